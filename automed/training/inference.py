"""A network's predictions for an `ImageDataset`, and temperature calibration."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from automed.models.fusion import Features
from automed.models.network import Network
from automed.training.config import Precision
from automed.training.context import LOCAL_CONTEXT, WorkerContext
from automed.training.device import autocast
from automed.training.image_dataset import ImageDataset
from automed.training.kernels.cpu_operations import use_cpu_kernels

_TEMPERATURES = np.geomspace(1, 32, 101).tolist()
_GPU_BATCH_PIXELS, _CPU_BATCH_PIXELS = 2**22, 2**18


class DivergedError(ArithmeticError):
    """Training produced values that are not finite."""


def predict_probabilities(
    network: Network,
    images: ImageDataset,
    precision: Precision = "fp32",
    context: WorkerContext = LOCAL_CONTEXT,
) -> NDArray[np.float32]:
    """Return class probabilities with the shape (images, classes)."""
    return compute_logits(network, images, precision, context).softmax(dim=1).numpy()


def compute_validation_loss(
    network: Network, held_out: ImageDataset, context: WorkerContext = LOCAL_CONTEXT
) -> float:
    """Return the cross-entropy of the raw logits, which is independent of the temperature."""
    logits = compute_logits(network, held_out, context=context) * network.temperature.cpu()
    return F.cross_entropy(logits, torch.tensor(held_out.labels)).item()


def calibrate_network(
    network: Network,
    held_out: ImageDataset,
    precision: Precision = "fp32",
    context: WorkerContext = LOCAL_CONTEXT,
) -> NDArray[np.float32]:
    """Set the temperature that minimizes the log-loss, and return the calibrated probabilities."""
    network.temperature.fill_(1)
    raw_logits = compute_logits(network, held_out, precision, context)
    return fit_temperature(network, raw_logits, held_out.labels)


def fit_temperature(
    network: Network, raw_logits: Tensor, labels: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Do what `calibrate_network` does, from logits that are already computed.

    The temperature is at least 1: a small validation set without errors would otherwise push every
    probability to 0 or 1.
    """
    logits, targets = _require_finite(raw_logits.cpu()), torch.tensor(labels)
    temperature = min(
        _TEMPERATURES, key=lambda value: F.cross_entropy(logits / value, targets).item()
    )
    network.temperature.fill_(temperature)
    return logits.div(temperature).softmax(dim=1).numpy()


def extract_features(
    network: Network,
    images: ImageDataset,
    patch_count: int,
    precision: Precision = "fp32",
    context: WorkerContext = LOCAL_CONTEXT,
) -> Features:
    """Return features with the shape (patches, images, values), on the network's device."""

    def compute_batch(pixels: Tensor) -> Features:
        return network.extract_features(pixels, patch_count)

    outputs = compute_outputs(
        network, images, compute_batch, precision, patch_count, context, image_axis=1
    )
    return Features(*outputs)


def compute_logits(
    network: Network,
    images: ImageDataset,
    precision: Precision = "fp32",
    context: WorkerContext = LOCAL_CONTEXT,
) -> Tensor:
    """Return temperature-scaled logits with the shape (images, classes), on the CPU."""
    patch_count = 1 if network.backbone_only else network.patch_count
    [logits] = compute_outputs(
        network, images, lambda pixels: [network(pixels)], precision, patch_count, context
    )
    return logits.cpu()


@torch.no_grad()
def compute_outputs(
    network: Network,
    images: ImageDataset,
    compute_batch: Callable[[Tensor], Sequence[Tensor]],
    precision: Precision,
    patch_count: int,
    context: WorkerContext,
    image_axis: int = 0,
) -> list[Tensor]:
    """Concatenate each output of `compute_batch` over all the images, along `image_axis`.

    Each rank computes one shard and receives the whole result. Running out of memory halves the
    batch size.
    """
    device, distributed = network.eval().mean.device, context.distributed
    distributed.broadcast_buffers(network)
    shard_indices = np.arange(len(images))[distributed.get_shard_slice(len(images))]
    shard = images.fetch_file(context.artifact_store).select_subset(shard_indices)
    batch_pixels = _GPU_BATCH_PIXELS if device.type == "cuda" else _CPU_BATCH_PIXELS
    batch_size = max(1, batch_pixels // (patch_count * network.resolution**2))
    batch_outputs: list[list[Tensor]] = []
    while len(shard) and not batch_outputs:
        try:
            with autocast(device, precision), use_cpu_kernels(device):
                batch_outputs = [
                    list(compute_batch(pixels))
                    for pixels, _ in shard.iterate_in_order(batch_size, device)
                ]
        except torch.OutOfMemoryError:
            batch_size = min(batch_size, len(shard)) // 2
            if not batch_size:
                raise
    if distributed.world_size > 1:
        cpu_outputs = [[output.cpu() for output in outputs] for outputs in batch_outputs]
        batch_outputs = distributed.all_gather(cpu_outputs)
    return [
        _require_finite(torch.cat(chunks, dim=image_axis).float().to(device))
        for chunks in zip(*batch_outputs, strict=True)
    ]


def _require_finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise DivergedError("the model's outputs are not finite; try a lower lr")
    return outputs
