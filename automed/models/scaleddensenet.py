"""ScaledDenseNet: DenseNet-BC, with its depth, width and resolution scaled together.

Kanawade et al., 2023, pp. 977-983, doi:10.18280/ria.370419.
"""

import math
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from automed.models.base import ModelConfig

_MAX_COST = 2  # the limit of alpha * beta^2 * gamma^2
_COST_EXPONENTS = {"alpha": 1, "beta": 2, "gamma": 2}  # of each coefficient in that product
_LAYERS_PER_BLOCK = {
    "paper": (3, 6, 12, 8),
    "densenet121": (6, 12, 24, 16),
    "shallow": (2, 4, 8, 6),
}
_MIN_RESOLUTION = 29  # px; below this, the last feature map is empty

Coefficient = Annotated[float, Field(ge=1, le=_MAX_COST)]


class ScaledDenseNetConfig(ModelConfig):
    """Scales depth, width and resolution by `alpha`, `beta` and `gamma` to the power `phi`."""

    base: Literal["paper", "densenet121", "shallow"] = "paper"
    alpha: Coefficient = 1.05
    beta: Coefficient = 1.0165
    gamma: Coefficient = 1.0773
    phi: Annotated[float, Field(ge=0, le=8)] = 3

    @model_validator(mode="after")
    def _validate_cost(self) -> Self:
        if (cost := _compute_cost(self.model_dump(), _COST_EXPONENTS)) > _MAX_COST + 1e-9:
            raise ValueError(
                f"alpha * beta^2 * gamma^2 is {cost:.3f}, and may be at most {_MAX_COST}"
            )
        return self

    @classmethod
    def constrain(cls, settings: Mapping[str, Any], drawn: Collection[str]) -> dict[str, Any]:
        """Reflect sampled coefficients that exceed the cost limit to a point within it.

        The ratios of their logarithms are preserved. The larger the excess, the lower the resulting
        cost, so that low costs are sampled too.
        """
        values = {key: settings.get(key, cls.model_fields[key].default) for key in _COST_EXPONENTS}
        if not all(type(value) in (int, float) and value >= 1 for value in values.values()):
            return {}  # validation reports the invalid value
        sampled_keys = _COST_EXPONENTS.keys() & set(drawn)
        log_budget = max(
            0, math.log(_MAX_COST / _compute_cost(values, _COST_EXPONENTS.keys() - sampled_keys))
        )
        log_cost = math.log(_compute_cost(values, sampled_keys))
        exponent = (log_budget / log_cost) ** 3 if log_cost > log_budget else 1
        return {
            key: _floor_with_tolerance(1e4 * values[key] ** exponent) / 1e4 for key in sampled_keys
        }

    @property
    def resolutions(self) -> tuple[int, ...]:
        return (32, 48, 64, 96, 128, 160, 224)

    def input_side(self, resolution: int) -> int:
        return max(_MIN_RESOLUTION, _floor_with_tolerance(resolution * self.gamma**self.phi))

    def build(self, classes: int, resolution: int, *, load_weights: bool) -> nn.Module:
        depth_scale, width_scale = self.alpha**self.phi, self.beta**self.phi
        channels, bottleneck_channels, growth_rate = (
            _floor_with_tolerance(width_scale * base_width) for base_width in (64, 128, 32)
        )
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        layers["stem"] = nn.Sequential(
            nn.Conv2d(3, channels, 7, 2, 3, bias=False),
            *self._build_norm_activation(channels),
            nn.MaxPool2d(3, 2, 1),
        )
        layers.update(self._build_inserted_blocks(0, channels))
        for block_number, base_layer_count in enumerate(_LAYERS_PER_BLOCK[self.base], start=1):
            block = layers[f"block{block_number}"] = nn.Sequential()
            for _ in range(_floor_with_tolerance(depth_scale * base_layer_count)):
                bottleneck_layers = [
                    *self._build_norm_activation(channels),
                    nn.Conv2d(channels, bottleneck_channels, 1, bias=False),
                ]
                growth_layers = [
                    *self._build_norm_activation(bottleneck_channels),
                    self._build_growth_layer(bottleneck_channels, growth_rate),
                ]
                block.append(_DenseLayer(*bottleneck_layers, *growth_layers))
                channels += growth_rate
            if block_number < len(_LAYERS_PER_BLOCK[self.base]):
                in_channels, channels = (
                    channels,
                    _floor_with_tolerance(0.5 * width_scale * channels),
                )
                layers[f"transition{block_number}"] = nn.Sequential(
                    *self._build_norm_activation(in_channels),
                    nn.Conv2d(in_channels, channels, 1, bias=False),
                    nn.AvgPool2d(2),
                )
            layers.update(self._build_inserted_blocks(block_number, channels))
        layers["pool"] = nn.Sequential(
            *self._build_norm_activation(channels), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )
        layers["classifier"] = nn.Linear(channels, classes)
        return nn.Sequential(layers)

    def _build_norm_activation(self, channels: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]

    def _build_growth_layer(self, in_channels: int, out_channels: int) -> nn.Module:
        return nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)

    def _build_inserted_blocks(self, slot: int, channels: int) -> list[tuple[str, nn.Module]]:
        """Return the named layers after the stem (slot 0), or after block and transition `slot`."""
        return []


class _DenseLayer(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.layers(x)], dim=1)


def _compute_cost(values: Mapping[str, Any], keys: Collection[str]) -> float:
    return math.prod(float(values[key]) ** _COST_EXPONENTS[key] for key in keys)


def _floor_with_tolerance(value: float) -> int:
    return math.floor(value + 1e-9)
