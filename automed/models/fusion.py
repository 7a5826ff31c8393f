"""Heads that classify from a backbone's deep features and handcrafted features, as in CNMP."""

import math
from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from automed.models.base import ModelConfig
from automed.models.handcrafted import HANDCRAFTED_FEATURE_COUNT

_FOURIER_FEATURE_COUNT = 1024
_HEAD_SETTINGS = {"fusion", "fusion_lambda", "fusion_width", "svm_c", "kpca_components", "patches"}


class Features(NamedTuple):
    """The features of image patches. Each tensor is (patches, batch, values)."""

    handcrafted: Tensor
    deep: Tensor  # the input of the backbone's classifier
    logits: Tensor  # the output of the backbone's classifier


class Fusion(ModelConfig):
    """The settings of a model whose backbone is trained first, and whose head is fitted on it."""

    fusion: Literal["none", "lambda", "mlp", "svm_handcrafted", "svm_both", "kpca"] = "none"
    fusion_lambda: Annotated[float, Field(ge=0, le=1)] = 0.5
    fusion_width: PositiveInt = 512
    svm_c: PositiveFloat = 1.0
    kpca_components: Annotated[int, Field(ge=1, le=_FOURIER_FEATURE_COUNT)] = 128
    patch_size: Annotated[float, Field(ge=0.25, le=1)] = 1.0
    patches: Annotated[int, Field(ge=1, le=64)] = 1
    first_patch: Literal["whole", "centre"] = "centre"

    def unused(self) -> set[str]:
        is_used_by_key = {
            "fusion_lambda": self.fusion == "lambda",
            "fusion_width": self.fusion == "mlp",
            "svm_c": self.fusion.startswith("svm"),
            "kpca_components": self.fusion == "kpca",
            "patches": self.patch_size < 1,
            "first_patch": self.patch_size < 1,
        }
        return super().unused() | {key for key, is_used in is_used_by_key.items() if not is_used}

    @property
    def uses_backbone(self) -> bool:
        """Whether the head uses deep features, and not only handcrafted ones."""
        return self.fusion != "svm_handcrafted"

    def get_backbone_config(self) -> Self:
        """Return this config with the default head: equal for configs that differ only there."""
        defaults = {key: Fusion.model_fields[key].default for key in _HEAD_SETTINGS}
        return self.model_copy(update=defaults)


class FusionHead(nn.Module):
    """Standardizes the features, maps them as `config.fusion` says, and applies a linear layer.

    `deep_width` is the number of deep features, or 0 if the head uses none.
    """

    mean: Tensor
    spread: Tensor  # the standard deviation of each feature

    def __init__(self, config: Fusion, deep_width: int, class_count: int) -> None:
        super().__init__()
        self.config = config
        width = HANDCRAFTED_FEATURE_COUNT + deep_width
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.mapping: nn.Module
        if config.fusion == "lambda":
            self.mapping = WeightedConcat(config.fusion_lambda)
        elif config.fusion == "mlp":
            self.mapping = nn.Sequential(nn.Linear(width, config.fusion_width), nn.ReLU())
            width = config.fusion_width
        else:
            self.mapping, width = _FourierFeatures(width), _FOURIER_FEATURE_COUNT
        self.output = nn.Linear(width, class_count)

    def concatenate_features(self, features: Features) -> Tensor:
        """Return the handcrafted features, followed by the deep ones if the head uses them."""
        if not self.config.uses_backbone:
            return features.handcrafted
        return torch.cat([features.handcrafted, features.deep], dim=-1)

    def standardize_features(self, features: Features) -> Tensor:
        """Return the concatenated features as z-scores under the training statistics."""
        return (self.concatenate_features(features) - self.mean) / self.spread

    def forward(self, features: Features) -> Tensor:
        logits: Tensor = self.output(self.mapping(self.standardize_features(features)))
        return logits


class WeightedConcat(nn.Module):
    """Scales handcrafted features by `handcrafted_weight`, and deep ones by its complement."""

    def __init__(self, handcrafted_weight: float) -> None:
        super().__init__()
        self.handcrafted_weight = handcrafted_weight

    def forward(self, x: Tensor) -> Tensor:
        handcrafted, deep = x[..., :HANDCRAFTED_FEATURE_COUNT], x[..., HANDCRAFTED_FEATURE_COUNT:]
        return torch.cat(
            [self.handcrafted_weight * handcrafted, (1 - self.handcrafted_weight) * deep], dim=-1
        )


class _FourierFeatures(nn.Module):
    """Random Fourier features, which approximate the RBF kernel with gamma = 1 / `width`.

    An exact kernel would have to store the features of training images in the model.
    """

    frequencies: Tensor
    phases: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        frequencies = torch.randn(width, _FOURIER_FEATURE_COUNT) * math.sqrt(2 / width)
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("phases", torch.rand(_FOURIER_FEATURE_COUNT) * 2 * math.pi)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cos(x @ self.frequencies + self.phases) * math.sqrt(2 / _FOURIER_FEATURE_COUNT)
