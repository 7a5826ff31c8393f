"""A lightweight CNN for DermaMNIST: three convolutions and three linear layers.

Mateos Gonzalez, Jaramilla Nava, Sánchez Morales, García-Ramírez and Ramos-Aguilar,
arXiv:2504.01208, 2025.
"""

from collections import OrderedDict
from itertools import pairwise
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt, field_validator
from torch import Tensor, nn

from automed.models.activations import ACTIVATIONS, Activation
from automed.models.base import ModelConfig, Scaling

_HIDDEN_WIDTHS = (256, 128)
_PAPER_RESOLUTION = 28


class LightCNNConfig(ModelConfig):
    """`channels` selects the input's color channels; `widthN` is convolution N's output width."""

    activation: Activation = "relu"
    channels: Literal["RGB", "RG", "RB", "GB"] = "RGB"
    width1: PositiveInt = 64
    width2: PositiveInt = 128
    width3: PositiveInt = 256
    padding: Literal["none", "same"] = "none"
    norm_momentum: Annotated[float, Field(gt=0, le=1)] = 0.1

    @field_validator("channels", mode="before")
    @classmethod
    def _uppercase_channels(cls, channels: object) -> object:
        return channels.upper() if isinstance(channels, str) else channels

    @property
    def scaling(self) -> Scaling:
        return "unit"

    @property
    def resolutions(self) -> tuple[int, ...]:
        return (_PAPER_RESOLUTION, 64, 96, 128)

    def build(self, classes: int, resolution: int, *, load_weights: bool) -> nn.Module:
        activation, padding = ACTIVATIONS[self.activation], int(self.padding == "same")
        layers: OrderedDict[str, nn.Module] = OrderedDict(keep=_ChannelSelector(self.channels))
        widths = (len(self.channels), self.width1, self.width2, self.width3)
        map_size = resolution
        for block_number, (in_width, out_width) in enumerate(pairwise(widths), start=1):
            layers[f"block{block_number}"] = nn.Sequential(
                nn.Conv2d(in_width, out_width, 3, padding=padding),
                activation(),
                nn.BatchNorm2d(out_width, eps=1e-3, momentum=self.norm_momentum),
                nn.MaxPool2d(2),
            )
            map_size = (map_size - 2 + 2 * padding) // 2
        if resolution > _PAPER_RESOLUTION:  # keep the parameter count independent of the resolution
            layers["pool"], map_size = nn.AdaptiveAvgPool2d(1), 1
        head = layers["head"] = nn.Sequential(nn.Flatten())
        for in_width, out_width in pairwise((self.width3 * map_size**2, *_HIDDEN_WIDTHS)):
            head.extend([nn.Linear(in_width, out_width), activation()])
        head.append(nn.Linear(_HIDDEN_WIDTHS[-1], classes))
        return nn.Sequential(layers).apply(_initialize_as_keras)


class _ChannelSelector(nn.Module):
    def __init__(self, channel_names: str) -> None:
        super().__init__()
        self.channel_indices = ["RGB".index(name) for name in channel_names]

    def forward(self, x: Tensor) -> Tensor:
        if len(self.channel_indices) == 3:
            return x
        channels_last = torch.stack([x[:, index] for index in self.channel_indices], dim=3)
        return channels_last.permute(0, 3, 1, 2)


def _initialize_as_keras(layer: nn.Module) -> None:
    """Apply Keras's default initialization: Glorot-uniform weights and zero biases."""
    if isinstance(layer, nn.Conv2d | nn.Linear):
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.get_parameter("bias"))
