"""A backbone that is trained once per fit, so that each trial only fits a head on its features."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from automed.models.base import ModelConfig
from automed.models.fusion import Features
from automed.models.network import Network
from automed.stats.metrics import Probabilities
from automed.training.checkpoint import (
    CheckpointManager,
    load_tensors,
    load_weights,
    save_tensors,
    save_weights,
)
from automed.training.config import TrainingConfig
from automed.training.context import WorkerContext
from automed.training.device import get_default_device
from automed.training.fusion_training import (
    FeatureCache,
    build_feature_cache,
    compute_feature_cache_size,
    fit_fusion_head,
)
from automed.training.inference import extract_features, fit_temperature
from automed.training.loop import create_network, train_network
from automed.tuning.progress import ProgressMessage
from automed.tuning.training_splits import SharedBackbone, TrainingSplit


@dataclass(frozen=True)
class BackbonesTrained:
    """The last event of a `SharedBackboneJob`, with one backbone for each fit."""

    backbones: list[SharedBackbone]


@dataclass(frozen=True)
class SharedBackboneJob:
    """Trains the backbones, and stores their weights and features in `output_directory`."""

    model: ModelConfig
    training_config: TrainingConfig
    class_count: int
    resolution: int
    patch_count: int  # the most that a head may use
    report_count: int
    training_splits: list[TrainingSplit]
    checkpoint_managers: list[CheckpointManager]
    training_seconds: float  # from the submission, for all fits
    feature_seconds: float  # in addition, for all fits
    output_directory: Path

    def __call__(self, context: WorkerContext) -> Iterator[ProgressMessage | BackbonesTrained]:
        training_deadline = time.time() - context.queue_seconds + self.training_seconds
        backbones, fit_count, device = [], len(self.training_splits), get_default_device()
        for index, split in enumerate(self.training_splits):
            network = create_network(
                self.model, self.class_count, self.resolution, device, split.seed, context=context
            )
            # The feature extraction of the earlier fits does not count as training time.
            deadline, now = (
                training_deadline + index * self.feature_seconds / fit_count,
                time.time(),
            )
            name = "Backbone" if fit_count == 1 else f"Backbone {index + 1} of {fit_count}"
            for progress in train_network(
                network,
                self.training_config,
                split.train,
                seed=split.seed,
                report_count=self.report_count,
                deadline=now + (deadline - now) / (fit_count - index),
                val=split.val,
                checkpoint_manager=self.checkpoint_managers[index],
                context=context,
            ):
                yield ProgressMessage(
                    f"{name}: {progress.epochs:.3g} epochs, training loss {progress.loss:.3f}"
                )
            weights_file = self.output_directory / f"backbone{index}"
            features_file = self.output_directory / f"features{index}"
            backbones.append(SharedBackbone(weights_file, features_file, progress))
            self._save_backbone(network, split, backbones[-1], context)
        yield BackbonesTrained(backbones)

    def _save_backbone(
        self,
        network: Network,
        split: TrainingSplit,
        backbone: SharedBackbone,
        context: WorkerContext,
    ) -> None:
        size = compute_feature_cache_size(backbone.progress.epochs * len(split.train))
        precision = backbone.progress.precision
        cache = build_feature_cache(
            network, split.train, size, self.patch_count, split.seed, precision, context=context
        )
        val_features = extract_features(network, split.val, self.patch_count, context=context)
        tensors = {"labels": cache.labels}
        for prefix, features in (("train", cache.features), ("val", val_features)):
            tensors |= {f"{prefix}.{name}": tensor for name, tensor in features._asdict().items()}
        save_weights(network, backbone.weights_file, context)
        save_tensors(tensors, backbone.features_file, context)


@torch.no_grad()
def fit_head_on_backbone(
    network: Network, split: TrainingSplit, class_balance: float, context: WorkerContext
) -> Probabilities:
    """Load the backbone, fit the head and the temperature, and predict the validation images."""
    assert split.backbone
    load_weights(network, split.backbone.weights_file, context, strict=False)
    stored = load_tensors(split.backbone.features_file, context)
    tensors = {name: tensor.to(network.mean.device) for name, tensor in stored.items()}
    train_features, val_features = (
        Features(*(tensors[f"{prefix}.{name}"][: network.patch_count] for name in Features._fields))
        for prefix in ("train", "val")
    )
    if network.fusion:
        cache = FeatureCache(train_features, tensors["labels"])
        fit_fusion_head(network.fusion, cache, class_balance, split.seed)
    return fit_temperature(network, network.aggregate_patch_logits(val_features), split.val.labels)
