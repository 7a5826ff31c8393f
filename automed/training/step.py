"""One optimization step: augmentation, gradients and the parameter update."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from automed.models.base import InsertedBlock
from automed.models.network import Network, scale_to_unit_range
from automed.training.augment import augment_batch
from automed.training.checkpoint import ComponentState
from automed.training.config import Precision, TrainingConfig
from automed.training.device import PrecisionAutotuner
from automed.training.distributed import SINGLE_PROCESS, DistributedContext
from automed.training.gradients import GradientAccumulator
from automed.training.kernels.cuda_graph import StepGraph

# Gates start at zero and must open within the training, so a shorter training raises their lr.
_STEPS_TO_OPEN_GATES = 250
_MAX_GATE_SPEEDUP = 10


class TrainingStep:
    """A callable that owns the optimizer, and recovers from running out of memory."""

    def __init__(
        self,
        network: Network,
        training_config: TrainingConfig,
        sample_pixels: Tensor,
        step_count: int,
        seed: int,
        batch_size: int | None = None,
        saved_state: ComponentState | None = None,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        """`sample_pixels` is a few training images on the device. `batch_size` spans all ranks."""
        device = network.mean.device
        self.network = network
        self._distributed = distributed
        self.training_config = training_config.with_model_defaults(network.config)
        self.autotuner = PrecisionAutotuner(device, training_config.precision, distributed)
        self._batch_size = batch_size
        self._generator = torch.Generator(device).manual_seed(seed)
        self._scaler = torch.amp.GradScaler(
            device.type, enabled="fp16" in self.autotuner.candidates
        )
        self._inserted_blocks = [
            module for module in network.modules() if isinstance(module, InsertedBlock)
        ]
        self._parameters = list(network.body.parameters())
        self._lr_factors = (
            saved_state.metadata["scales"]
            if saved_state
            else self._compute_lr_factors(sample_pixels, step_count)
        )
        self._optimizer = self._build_optimizer()
        self._gradients = GradientAccumulator(
            network, training_config.label_smoothing, self._scaler.scale, distributed.world_size
        )
        self._graphs: dict[Precision, StepGraph] = {}
        self._may_capture, self._is_updating = True, False
        self._needs_dry_run = distributed.world_size > 1 and device.type == "cuda"
        if saved_state:
            self._restore_state(saved_state)
        self._enter_training_mode()

    def __call__(self, pixels: Tensor, labels: Tensor, lr_multiplier: float) -> Tensor:
        """Take a step, and return the loss on the device. The ranks' losses sum to the batch's."""
        if not self.network.training:
            self._enter_training_mode()
        for group in self._optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(group["peak_lr"] * lr_multiplier)
            else:
                group["lr"] = group["peak_lr"] * lr_multiplier
        if self._needs_dry_run:
            # A rank cannot repeat a collective step, so a dry run finds its microbatch size first.
            self._retry_out_of_memory(partial(self._take_dry_run_step, pixels, labels), len(labels))
            self._needs_dry_run = False
        with self.autotuner.time_step() as precision:
            if self._distributed.world_size > 1:
                return self._take_eager_step(precision, pixels, labels)
            step = partial(self._take_single_process_step, precision, pixels, labels)
            return self._retry_out_of_memory(step, len(labels))

    def get_state(self) -> ComponentState:
        """Return the optimizer, scaler and augmentation state to store in a checkpoint."""
        tensors = {
            f"{index}.{name}": value
            for index, parameter in enumerate(self._parameters)
            for name, value in self._optimizer.state.get(parameter, {}).items()
        }
        tensors[self._generator.device.type] = self._generator.get_state()
        return ComponentState(
            {"scales": self._lr_factors, "scaler": self._scaler.state_dict()}, tensors
        )

    def _restore_state(self, state: ComponentState) -> None:
        if state.metadata["scaler"]:
            self._scaler.load_state_dict(state.metadata["scaler"])
        for key, value in state.tensors.items():
            index, _, name = key.partition(".")
            if name:
                parameter = self._parameters[int(index)]
                # A fused optimizer needs each moment in the memory format of its parameter.
                moment = torch.empty_like(parameter) if value.ndim else parameter.new_empty(())
                self._optimizer.state[parameter][name] = moment.copy_(value)
            elif key == self._generator.device.type:
                self._generator.set_state(value)

    def _retry_out_of_memory(self, step: Callable[[], Tensor], image_count: int) -> Tensor:
        """Repeat `step` after running out of memory, without graphs or in smaller microbatches."""
        generator_state = self._generator.get_state()
        while True:
            try:
                return step()
            except torch.OutOfMemoryError:
                if any(graph.has_memory_pool for graph in self._graphs.values()):
                    self._may_capture = False  # the eager steps before the capture did fit
                elif self._is_updating or not self._gradients.halve_microbatch_size(image_count):
                    raise
            if self._is_updating:
                self._scaler.update(self._scaler.get_scale())  # discards the partial update
                self._is_updating = False
            self._optimizer.zero_grad()
            self._generator.set_state(generator_state)
            self._graphs.clear()
            torch.cuda.empty_cache()

    def _take_single_process_step(
        self, precision: Precision, pixels: Tensor, labels: Tensor
    ) -> Tensor:
        if not (pixels.is_cuda and self._may_capture):
            return self._take_eager_step(precision, pixels, labels)
        if self.autotuner.is_finished and len(self._graphs) > 1:
            self._graphs = {precision: self._graphs[precision]}  # frees the other graphs
        if precision not in self._graphs:
            self._graphs[precision] = StepGraph(self._generator)
        return self._graphs[precision](partial(self._take_eager_step, precision), pixels, labels)

    def _take_dry_run_step(self, pixels: Tensor, labels: Tensor) -> Tensor:
        generator_state = self._generator.get_state()
        # Reserves the memory of the optimizer's two moments.
        moments = [torch.empty_like(parameter) for parameter in 2 * self._parameters]
        try:
            return self._compute_gradients(
                self.autotuner.candidates[0], pixels, labels, all_reduce=False
            )
        finally:
            del moments
            self._optimizer.zero_grad()
            self._generator.set_state(generator_state)

    def _take_eager_step(self, precision: Precision, pixels: Tensor, labels: Tensor) -> Tensor:
        loss = self._compute_gradients(precision, pixels, labels, all_reduce=True)
        self._is_updating = True  # the update's memory is independent of the microbatch size
        if self.training_config.clip_norm:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._parameters, self.training_config.clip_norm, foreach=True)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._is_updating = False
        return loss

    def _compute_gradients(
        self, precision: Precision, pixels: Tensor, labels: Tensor, all_reduce: bool
    ) -> Tensor:
        network, batch_size = self.network, self._batch_size or len(labels)
        scaled_images = augment_batch(
            scale_to_unit_range(pixels),
            network.resolution,
            self.training_config,
            self._generator,
            network.patch_size,
            batch_size,
            self._distributed,
        )
        return self._gradients.accumulate_gradients(
            scaled_images, labels, batch_size, precision, all_reduce
        )

    def _enter_training_mode(self) -> None:
        self.network.train()
        if self.training_config.freeze_norms:
            # At low resolutions, batch statistics damage features that the stored ones preserve.
            for module in self.network.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
            for block in self._inserted_blocks:
                block.train()

    def _compute_lr_factors(self, sample_pixels: Tensor, step_count: int) -> list[float]:
        """Return each parameter's learning-rate factor, which is 1 outside inserted blocks.

        A block's output is normalized, but a pretrained backbone's features are many times larger,
        by a different factor at each depth. Scaling a gate's learning rate by the standard
        deviation of its block's input gives the block the same relative effect at every depth.
        """
        scale = self.training_config.block_lr_scale
        assert scale
        scales = {
            parameter: scale for block in self._inserted_blocks for parameter in block.parameters()
        }

        speedup = min(max(1, _STEPS_TO_OPEN_GATES / step_count), _MAX_GATE_SPEEDUP)

        def record_gate_scales(block: InsertedBlock, inputs: tuple[Tensor, ...]) -> None:
            scales.update(
                dict.fromkeys(block.get_gates(), speedup * scale * inputs[0].std().item())
            )

        if self._inserted_blocks and self.network.config.pretrained:
            with ExitStack() as hooks, torch.no_grad():
                for block in self._inserted_blocks:
                    hooks.enter_context(block.register_forward_pre_hook(record_gate_scales))
                self.network.eval()(sample_pixels)
        local_scales = [scales.get(parameter, 1) for parameter in self._parameters]
        return self._distributed.broadcast_values(*local_scales)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        config = self.training_config
        assert config.lr
        parameters_by_group: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter, scale in zip(self._parameters, self._lr_factors, strict=True):
            lr = config.lr * config.lr_scale * scale
            decay = config.weight_decay if parameter.ndim > 1 else 0
            parameters_by_group.setdefault((lr, decay), []).append(parameter)
        groups = [
            {"params": parameters, "peak_lr": lr, "weight_decay": decay}
            for (lr, decay), parameters in parameters_by_group.items()
        ]
        if on_gpu := self.network.mean.is_cuda:
            for group in groups:  # a CUDA graph would freeze a Python float at capture
                group["lr"] = self.network.mean.new_zeros(())
        if config.optimizer == "sgd":
            return torch.optim.SGD(groups, momentum=0.9, nesterov=True, fused=True)
        return torch.optim.AdamW(groups, fused=True, capturable=on_gpu)
