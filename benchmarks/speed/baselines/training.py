"""A training step in the style of PyTorch's and torchvision's guides."""

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import InterpolationMode, v2

BATCH_SIZE = 32
AUGMENTATION_TRANSFORMS = [
    v2.RandomHorizontalFlip(),
    v2.RandomAffine(15, (0.05, 0.05), (0.86, 1.16), interpolation=InterpolationMode.BILINEAR),
    v2.ColorJitter(0.15, 0.15),
]
NORMALIZATION_TRANSFORMS = [
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]


def run_training_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, pixels: torch.Tensor, labels: torch.Tensor
) -> None:
    """Train on one batch of normalised NCHW `pixels`: in fp32 on a CPU, and in bf16 on a GPU."""
    with torch.autocast("cuda", torch.bfloat16, enabled=pixels.is_cuda):
        loss = F.cross_entropy(model(pixels), labels)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
