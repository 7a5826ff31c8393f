"""A batch's gradients: accumulated over microbatches, and averaged over the ranks."""

from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from automed.models.network import Network
from automed.training.config import Precision
from automed.training.device import autocast
from automed.training.kernels.cpu_operations import use_cpu_kernels

_MIN_MICROBATCH_SIZE = 2  # for batch normalization


class _BodyClassifier(nn.Module):
    """Exposes `compute_body_logits` as `forward`, which is the only method that DDP wraps."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, scaled_images: Tensor) -> Tensor:
        return self.network.compute_body_logits(scaled_images)


class GradientAccumulator:
    """Runs the forward and backward passes. `scale_loss` is a gradient scaler's `scale`."""

    def __init__(
        self,
        network: Network,
        label_smoothing: float,
        scale_loss: Callable[[Tensor], Tensor],
        world_size: int,
    ) -> None:
        self.microbatch_count = 1
        self._label_smoothing, self._scale_loss = label_smoothing, scale_loss
        self._world_size = world_size
        self._model = _BodyClassifier(network)
        self._ddp_model = None
        if world_size > 1:
            self._ddp_model = DistributedDataParallel(
                self._model, broadcast_buffers=False, find_unused_parameters=True
            )

    def accumulate_gradients(
        self,
        scaled_images: Tensor,
        labels: Tensor,
        batch_size: int,
        precision: Precision,
        all_reduce: bool,
    ) -> Tensor:
        """Return these images' contribution to the mean loss of the global `batch_size`."""
        ddp_model = self._ddp_model if all_reduce else None
        microbatches = zip(
            scaled_images.tensor_split(self.microbatch_count),
            labels.tensor_split(self.microbatch_count),
            strict=True,
        )
        losses = []
        for index, (images, targets) in enumerate(microbatches):
            is_last = index == self.microbatch_count - 1
            with ddp_model.no_sync() if ddp_model and not is_last else nullcontext():
                with autocast(images.device, precision), use_cpu_kernels(images.device):
                    logits = (ddp_model or self._model)(images)
                loss = F.cross_entropy(
                    logits.float(), targets, label_smoothing=self._label_smoothing
                )
                loss = loss * (len(targets) / batch_size)
                self._scale_loss(loss * self._world_size).backward()  # DDP averages the ranks
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def halve_microbatch_size(self, image_count: int) -> bool:
        """Return False if the microbatches of `image_count` images are already at the minimum."""
        previous_count = self.microbatch_count
        self.microbatch_count = max(1, min(2 * previous_count, image_count // _MIN_MICROBATCH_SIZE))
        return self.microbatch_count > previous_count
