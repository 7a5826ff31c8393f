"""ShuffleNet V2 with squeeze-and-excitation (SE) or selective-kernel (SK) attention in each unit.

Fang, Yang, Wang, Liu and Liu, Computational Intelligence and Neuroscience, 2022,
doi:10.1155/2022/9675628.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field, field_validator
from timm.layers import SqueezeExcite
from torch import Tensor, nn

from automed.models.base import ModelConfig

_UNITS_PER_STAGE = (4, 8, 4)
# The output channels of the three stages and of the last convolution, by width multiplier.
_CHANNELS = {
    0.5: (48, 96, 192, 1024),
    1.0: (116, 232, 464, 1024),
    1.5: (176, 352, 704, 1024),
    2.0: (244, 488, 976, 2048),
}
_MIN_SELECTOR_CHANNELS = 32


class Attention(ModelConfig):
    """The attention settings, for any backbone with 3x3 convolutions."""

    attention: Literal["none", "se", "sk"] = "none"
    reduction: Annotated[int, Field(ge=1)] = 16

    def unused(self) -> set[str]:
        return super().unused() | ({"reduction"} if self.attention == "none" else set())

    def build_attention_layer(
        self, build_convolution: Callable[[int], nn.Module], channels: int
    ) -> nn.Module:
        """Build a 3x3 layer with the selected attention.

        `build_convolution(dilation)` builds the plain layer, which has `channels` output channels.
        """
        reduced_channels = channels // self.reduction
        if self.attention == "sk":
            return SelectiveKernel(
                build_convolution, channels, max(reduced_channels, _MIN_SELECTOR_CHANNELS)
            )
        if self.attention == "se":
            excite = SqueezeExcite(channels, rd_channels=max(1, reduced_channels))
            return nn.Sequential(build_convolution(1), excite)
        return build_convolution(1)


class ShuffleNetConfig(Attention):
    """`width` is one of the four published width multipliers of ShuffleNet V2."""

    width: float = 1.0

    @field_validator("width")
    @classmethod
    def _validate_width(cls, width: float) -> float:
        if width not in _CHANNELS:
            raise ValueError(f"give one of {', '.join(map(str, _CHANNELS))}")
        return width

    def unused(self) -> set[str]:
        max_branch_channels = _CHANNELS[self.width][2] // 2
        is_always_clamped = (
            self.attention == "sk"
            and max_branch_channels // self.reduction <= _MIN_SELECTOR_CHANNELS
        )
        return super().unused() | ({"reduction"} if is_always_clamped else set())

    def build(self, classes: int, resolution: int, *, load_weights: bool) -> nn.Module:
        *stage_channels, head_channels = _CHANNELS[self.width]
        in_channels = 24
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        layers["stem"] = nn.Sequential(
            nn.Conv2d(3, in_channels, 3, 2, 1, bias=False),
            nn.BatchNorm2d(in_channels),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
        )
        for stage_number, (out_channels, unit_count) in enumerate(
            zip(stage_channels, _UNITS_PER_STAGE, strict=True), start=1
        ):
            layers[f"stage{stage_number}"] = nn.Sequential(
                _ShuffleUnit(self, in_channels, out_channels, stride=2),
                *(
                    _ShuffleUnit(self, out_channels, out_channels, stride=1)
                    for _ in range(unit_count - 1)
                ),
            )
            in_channels = out_channels
        layers["head"] = nn.Sequential(
            _build_pointwise_conv(in_channels, head_channels),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(head_channels, classes),
        )
        return nn.Sequential(layers)


class SelectiveKernel(nn.Module):
    """A plain and a dilated convolution, mixed for each channel by a softmax across the two."""

    def __init__(
        self, build_convolution: Callable[[int], nn.Module], channels: int, hidden_channels: int
    ) -> None:
        super().__init__()
        self.near, self.far = build_convolution(1), build_convolution(2)  # plain, dilated
        self.select = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            _build_pointwise_conv(channels, hidden_channels),
            nn.Conv2d(hidden_channels, 2 * channels, 1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        plain, dilated = self.near(x), self.far(x)
        plain_logit, dilated_logit = self.select(plain + dilated).chunk(2, dim=1)
        mixed: Tensor = dilated + torch.sigmoid(plain_logit - dilated_logit) * (plain - dilated)
        return mixed


class _ShuffleUnit(nn.Module):
    def __init__(self, config: Attention, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        branch_channels = out_channels // 2
        self.side = None
        if stride > 1:
            self.side = nn.Sequential(
                _build_depthwise_conv(in_channels, stride),
                _build_pointwise_conv(in_channels, branch_channels),
            )
        self.main = nn.Sequential(
            _build_pointwise_conv(in_channels if stride > 1 else branch_channels, branch_channels),
            config.build_attention_layer(
                lambda dilation: _build_depthwise_conv(branch_channels, stride, dilation),
                branch_channels,
            ),
            _build_pointwise_conv(branch_channels, branch_channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut, main_input = x.chunk(2, dim=1) if self.side is None else (self.side(x), x)
        halves = [shortcut, self.main(main_input)]
        # Interleaving the halves does the concatenation and the channel shuffle in one copy.
        if torch.onnx.is_in_onnx_export():
            return torch.stack(halves, dim=2).flatten(1, 2)
        channels_last = [half.permute(0, 2, 3, 1) for half in halves]
        return torch.stack(channels_last, dim=4).flatten(3).permute(0, 3, 1, 2)


def _build_pointwise_conv(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def _build_depthwise_conv(channels: int, stride: int, dilation: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, channels, 3, stride, dilation, dilation, groups=channels, bias=False),
        nn.BatchNorm2d(channels),
    )
