"""Augmentation of a whole batch on its device, with independent random values per image."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from automed.training.config import TrainingConfig
from automed.training.distributed import SINGLE_PROCESS, DistributedContext


def augment_batch(
    images: Tensor,
    resolution: int,
    training_config: TrainingConfig,
    generator: torch.Generator,
    crop_fraction: float = 1,
    batch_size: int | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> Tensor:
    """Augment `images` of the shape (batch, channels, height, width), with values in [0, 1].

    One affine warp crops, flips, rotates and resizes to `resolution`. `crop_fraction` is the size
    of a randomly positioned patch relative to the image. A rank passes its shard of `batch_size`
    images, which get the same random values as in a single process.
    """
    image_count, channels = images.shape[:2]
    noise = (
        torch.rand(8, batch_size or image_count, generator=generator, device=images.device) * 2 - 1
    )
    noise = noise[:, distributed.get_shard_slice(batch_size or image_count)]
    rotation, zoom, shift_x, shift_y, flip_x, flip_y, brightness, contrast = noise

    mean = images.mean(dim=(1, 2, 3), keepdim=True)
    gain = 1 + training_config.lighting * contrast.view(-1, 1, 1, 1)
    offset = training_config.lighting / 2 * brightness.view(-1, 1, 1, 1)
    adjusted_images = ((images - mean) * gain + mean + offset).clamp_(0, 1)

    angle = rotation * math.radians(training_config.rotation)
    scale = crop_fraction * torch.exp(zoom * training_config.zoom)
    scale_x = scale if training_config.flip == "none" else scale.copysign(flip_x)
    scale_y = scale.copysign(flip_y) if training_config.flip == "both" else scale
    max_shift = 2 * training_config.shift + 1 - crop_fraction  # grid coordinates span two units
    x_row = [scale_x * angle.cos(), -scale_y * angle.sin(), shift_x * max_shift]
    y_row = [scale_x * angle.sin(), scale_y * angle.cos(), shift_y * max_shift]
    matrices = torch.stack(x_row + y_row, dim=1).view(image_count, 2, 3)
    grid = F.affine_grid(
        matrices, [image_count, channels, resolution, resolution], align_corners=False
    )
    return F.grid_sample(adjusted_images, grid, padding_mode="reflection", align_corners=False)
