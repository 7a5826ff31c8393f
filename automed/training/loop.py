"""The training loop: its schedule, progress reports and checkpoints."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import islice

import torch

from automed.models.backbones import get_hub_location, use_weights_file
from automed.models.base import ModelConfig
from automed.models.network import Network, scale_to_unit_range
from automed.training.checkpoint import CheckpointManager, ComponentState
from automed.training.config import Precision, TrainingConfig
from automed.training.context import LOCAL_CONTEXT, WorkerContext
from automed.training.early_stopping import EarlyStopping
from automed.training.fusion_training import (
    build_feature_cache,
    compute_feature_cache_size,
    fit_fusion_head,
)
from automed.training.head_initialization import initialize_head_from_probe
from automed.training.image_dataset import ImageDataset, sample_balanced_batches
from automed.training.inference import DivergedError
from automed.training.step import TrainingStep
from automed.training.throughput import FORWARD_TIME_FRACTION

# Adam's first steps move every weight by the full learning rate, which damages pretrained features.
_MIN_WARMUP_STEPS = 25
_INITIALIZATION_SAMPLE_PIXELS = 1024 * 64**2
_WAVE_HALF_PERIOD_EPOCHS = 10  # Eff-PCNet's cosine annealing with T_max = 10

# Component names in checkpoint files. These and the field names of `TrainingProgress` are frozen.
_NETWORK_KEY = "network"
_LOOP_KEY = "descent"
_STEP_KEY = "stepper"
_EARLY_STOPPING_KEY = "stopping"
_FINAL_PROGRESS_KEY = "end"


@dataclass(frozen=True)
class TrainingProgress:
    """One progress report of `train_network`."""

    number: int  # from 1 to `report_count`, which is the end of the training
    epochs: float
    loss: float  # the mean training loss since the previous report
    precision: Precision


def create_network(
    config: ModelConfig,
    class_count: int,
    resolution: int,
    device: torch.device,
    seed: int,
    load_weights: bool = True,
    context: WorkerContext = LOCAL_CONTEXT,
) -> Network:
    """Seed torch and build a network on `device`. A remote worker gets the driver's weights."""
    load_weights = load_weights and config.pretrained
    with ExitStack() as stack:
        if load_weights and config.backbone_name:
            hub_location = get_hub_location(config.backbone_name)
            if weights_file := context.artifact_store.fetch_hub_file(*hub_location):
                stack.enter_context(use_weights_file(config.backbone_name, weights_file))
        torch.manual_seed(seed)
        network = Network(config, class_count, resolution, load_weights=load_weights)
    return move_to_device(network, device)


def move_to_device(network: Network, device: torch.device) -> Network:
    """Move `network` in place, in channels-last memory format, and return it."""
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def train_network(
    network: Network,
    training_config: TrainingConfig,
    images: ImageDataset,
    *,
    seed: int,
    report_count: int = 1,
    deadline: float = math.inf,
    val: ImageDataset | None = None,
    warm_start: bool = False,
    checkpoint_manager: CheckpointManager | None = None,
    context: WorkerContext = LOCAL_CONTEXT,
) -> Iterator[TrainingProgress]:
    """Train in place, and yield `report_count` evenly spaced reports, to validate or stop at.

    If the epochs would outlast `deadline`, a `time.time()` of this process, the schedule follows
    the clock, so the learning rate has always annealed by the last report. A fusion head is fitted
    just before that report. `val` is used only with `patience`. `warm_start` keeps the network's
    normalization and head. Training resumes from the checkpoint of `checkpoint_manager`, if any.
    """
    images = images.fetch_file(context.artifact_store)
    progress = TrainingProgress(report_count, epochs=0, loss=0, precision="fp32")
    if network.has_backbone:
        network.backbone_only = True
        checkpoint = checkpoint_manager.load_checkpoint(context) if checkpoint_manager else {}
        if checkpoint:
            network.load_state_dict(checkpoint[_NETWORK_KEY].tensors)
        elif not warm_start:
            _initialize_from_data(network, training_config, images, seed, context)
        if _FINAL_PROGRESS_KEY in checkpoint:
            progress = TrainingProgress(**checkpoint[_FINAL_PROGRESS_KEY].metadata)
        else:
            loop = TrainingLoop(
                network, training_config, images, seed, report_count, val, checkpoint, context
            )
            for progress in loop.run_steps(deadline, checkpoint_manager):
                if progress.number < report_count:
                    yield progress
            if checkpoint_manager and checkpoint_manager.save_at_end:
                states = {
                    _NETWORK_KEY: ComponentState({}, network.state_dict()),
                    _FINAL_PROGRESS_KEY: ComponentState(asdict(progress), {}),
                }
                checkpoint_manager.save_checkpoint(states, context)
        network.backbone_only = False
    if network.fusion:
        trained_image_count = progress.epochs * len(images) if network.has_backbone else math.inf
        row_count = compute_feature_cache_size(trained_image_count)
        feature_cache = build_feature_cache(
            network, images, row_count, network.patch_count, seed, progress.precision, context
        )
        fit_fusion_head(network.fusion, feature_cache, training_config.class_balance, seed)
    yield progress


def _initialize_from_data(
    network: Network,
    training_config: TrainingConfig,
    images: ImageDataset,
    seed: int,
    context: WorkerContext,
) -> None:
    """Set a new network's input normalization and head from a sample of the training images."""
    assert training_config.epochs is not None
    max_sample_size = max(
        network.config.min_probe_image_count, _INITIALIZATION_SAMPLE_PIXELS // network.resolution**2
    )
    sample_size = min(max_sample_size, max(512, round(training_config.epochs * len(images))))
    sample = images.sample_stratified(sample_size, seed)
    if network.config.scaling in ("centred", "standard"):
        pixels = scale_to_unit_range(torch.from_numpy(sample.read_pixels()))
        std, mean = torch.std_mean(pixels, dim=(0, 2, 3), keepdim=True)
        network.mean.copy_(mean)
        if network.config.scaling == "standard":
            network.std.copy_(std.clamp(min=0.01))
    if network.config.pretrained:
        initialize_head_from_probe(network, sample, training_config, context)


class TrainingLoop:
    """The optimization steps of one training. `checkpoint` is empty unless it resumes."""

    def __init__(
        self,
        network: Network,
        training_config: TrainingConfig,
        images: ImageDataset,
        seed: int,
        report_count: int,
        val: ImageDataset | None,
        checkpoint: dict[str, ComponentState],
        context: WorkerContext,
    ) -> None:
        assert training_config.epochs is not None
        self._network, self._config, self._images = network, training_config, images
        self._report_count, self._context = report_count, context
        self._batch_size = min(training_config.batch_size, len(images))
        self._step_count = max(
            report_count, round(training_config.epochs * len(images) / self._batch_size)
        )
        device, distributed = network.mean.device, context.distributed
        sample_pixels, _ = next(images.sample_stratified(8, seed).iterate_in_order(8, device))
        self._training_step = TrainingStep(
            network,
            training_config,
            sample_pixels,
            self._step_count,
            seed,
            self._batch_size,
            checkpoint.get(_STEP_KEY),
            distributed,
        )
        self._early_stopping: EarlyStopping | None = None
        if val and training_config.patience:
            self._early_stopping = EarlyStopping(network, val, training_config.patience, context)
        self._step_index, self._fraction_done, self._remaining_seconds = 0, 0.0, math.inf
        if checkpoint:
            self._restore_state(checkpoint)
        if not distributed.is_rank_zero:  # otherwise all ranks would use the same dropout masks
            torch.manual_seed(hash((seed, distributed.rank, self._step_index)))
        batch_indices = sample_balanced_batches(
            images.labels, self._batch_size, training_config.class_balance, seed
        )
        shard = distributed.get_shard_slice(self._batch_size)
        self._batches = images.iterate_batches(
            (indices[shard] for indices in islice(batch_indices, self._step_index, None)), device
        )

    @property
    def _trained_image_count(self) -> int:
        return self._step_index * self._batch_size

    @property
    def _epochs(self) -> float:
        return self._trained_image_count / len(self._images)

    def run_steps(
        self, deadline: float, checkpoint_manager: CheckpointManager | None
    ) -> Iterator[TrainingProgress]:
        """Train until the steps or the time run out, and yield each progress report."""
        distributed, early_stopping = self._context.distributed, self._early_stopping
        start_time, initial_fraction = time.time(), self._fraction_done
        budget_seconds = max(min(deadline - start_time, self._remaining_seconds), 1e-9)
        next_save_time = math.inf
        if checkpoint_manager:
            next_save_time = start_time + checkpoint_manager.interval_seconds
        for report_number in range(1, self._report_count + 1):
            losses: list[torch.Tensor] = []
            while self._fraction_done < report_number / self._report_count:
                losses.append(self._take_step())
                used_seconds = self._add_feature_cache_seconds(time.time() - start_time)
                time_fraction, is_save_due = distributed.broadcast_values(
                    initial_fraction + (1 - initial_fraction) * used_seconds / budget_seconds,
                    time.time() >= next_save_time,
                )
                self._fraction_done = max(self._step_index / self._step_count, time_fraction)
                if early_stopping and early_stopping.should_stop(self._epochs):
                    self._fraction_done = 1
                if checkpoint_manager and is_save_due and self._fraction_done < 1:
                    states = self._get_state(start_time + budget_seconds - time.time())
                    next_save_time = checkpoint_manager.save_checkpoint(states, self._context)
            if not losses:  # this report was passed before a restart, or within one slow step
                continue
            loss = sum(distributed.all_gather([torch.stack(losses).mean().item()]))
            if not math.isfinite(loss):
                raise DivergedError("the training loss is not finite; try a lower lr")
            is_finished, epochs = self._fraction_done >= 1, self._epochs
            if early_stopping and is_finished:
                epochs = early_stopping.restore_best_weights(epochs)
            yield TrainingProgress(
                self._report_count if is_finished else report_number,
                epochs,
                loss,
                self._training_step.autotuner.fastest_precision,
            )

    def _take_step(self) -> torch.Tensor:
        midpoint_fraction = min(1, self._fraction_done + 0.5 / self._step_count)
        lr_multiplier = _compute_lr_multiplier(self._config, midpoint_fraction, self._epochs)
        self._step_index += 1
        if self._config.warmup:
            lr_multiplier = min(lr_multiplier, self._step_index / _MIN_WARMUP_STEPS)
        return self._training_step(*next(self._batches), lr_multiplier)

    def _add_feature_cache_seconds(self, training_seconds: float) -> float:
        """Add the estimated time to build a fusion head's feature cache after the training."""
        if not self._network.fusion:
            return training_seconds
        image_count = self._trained_image_count
        cached_fraction = min(1, compute_feature_cache_size(image_count) / image_count)
        return training_seconds * (1 + FORWARD_TIME_FRACTION * cached_fraction)

    def _get_state(self, remaining_seconds: float) -> dict[str, ComponentState]:
        position = [self._trained_image_count, self._fraction_done, remaining_seconds]
        return {
            _NETWORK_KEY: ComponentState({}, self._network.state_dict()),
            _LOOP_KEY: ComponentState({"position": position}, {"random": torch.get_rng_state()}),
            _STEP_KEY: self._training_step.get_state(),
            _EARLY_STOPPING_KEY: (
                self._early_stopping.get_state() if self._early_stopping else ComponentState({}, {})
            ),
        }

    def _restore_state(self, checkpoint: dict[str, ComponentState]) -> None:
        state = checkpoint[_LOOP_KEY]
        image_count, self._fraction_done, self._remaining_seconds = state.metadata["position"]
        # The position is in images, because the batch size can change with the world size.
        self._step_index = image_count // self._batch_size
        torch.set_rng_state(state.tensors["random"])
        if self._early_stopping:
            self._early_stopping.restore_state(checkpoint[_EARLY_STOPPING_KEY])


def _compute_lr_multiplier(config: TrainingConfig, fraction_done: float, epochs: float) -> float:
    """Return the learning rate as a fraction of its peak."""
    if fraction_done < config.warmup:
        return fraction_done / config.warmup
    if config.schedule == "constant":
        return 1
    if config.schedule == "wave":
        return (1 + math.cos(math.pi * int(epochs) / _WAVE_HALF_PERIOD_EPOCHS)) / 2
    decay_fraction = (fraction_done - config.warmup) / (1 - config.warmup)
    if config.schedule == "linear":
        return 1 - decay_fraction
    return (1 + math.cos(math.pi * decay_fraction)) / 2
