"""A truncated timm backbone, with a linear head on the pooled features of several stages.

The last stages of an ImageNet model hold most of its parameters, and are specific to ImageNet.
The textures and shapes that earlier stages detect discriminate better between medical images.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from timm.models import FeatureListNet, VisionTransformer
from torch import Tensor, nn

from automed.models.backbones import create_backbone

_MAX_POOLED_STAGES = 5


class BackboneInfo(NamedTuple):
    """The properties of a timm model that are needed before it is built."""

    widths: tuple[int, ...]  # the channel count of each stage, or of each transformer block
    has_batch_norm: bool
    patch_size: int | None  # px; None unless the backbone is a vision transformer


@cache
def get_backbone_info(name: str) -> BackboneInfo:
    """Inspect the timm model `name` on the meta device, without loading weights."""
    with torch.device("meta"):
        model: Any = create_backbone(name, 0, 224, load_weights=False)
    stages = getattr(model, "feature_info", ())
    return BackboneInfo(
        widths=tuple(stage["num_chs"] for stage in getattr(stages, "info", stages)),
        has_batch_norm=any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()),
        patch_size=model.patch_embed.patch_size[0]
        if isinstance(model, VisionTransformer)
        else None,
    )


def select_stage_indices(name: str, depth: float) -> list[int]:
    """Return evenly spaced, ascending indices into the first `depth` (a fraction) of the stages."""
    stage_count = math.ceil(depth * len(get_backbone_info(name).widths))
    stride = math.ceil(stage_count / _MAX_POOLED_STAGES)
    return sorted(range(stage_count - 1, -1, -stride))


class MultiStageHead(nn.Linear):
    """A linear layer on standardized features, so that all stages learn at the same rate."""

    centre: Tensor  # the mean of each feature
    spread: Tensor  # the standard deviation of each feature

    def __init__(self, widths: list[int], class_count: int) -> None:
        super().__init__(sum(widths), class_count)
        self.widths = widths
        self.register_buffer("centre", torch.zeros(sum(widths)))
        self.register_buffer("spread", torch.ones(sum(widths)))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward((input - self.centre) / self.spread)


class MultiStageNetwork(nn.Module):
    """The first `depth` (a fraction) of the stages of timm's `name`, under a `MultiStageHead`.

    The head's input is the spatial mean of each selected stage, and its class token if it has one.
    """

    def __init__(
        self, name: str, depth: float, class_count: int, resolution: int, load_weights: bool
    ) -> None:
        super().__init__()
        self.stage_indices = select_stage_indices(name, depth)
        model: Any = create_backbone(name, 0, resolution, load_weights=load_weights)
        self._has_class_token = isinstance(model, VisionTransformer) and model.cls_token is not None
        if hasattr(model, "prune_intermediate_layers"):
            model.prune_intermediate_layers(
                self.stage_indices, prune_norm=not self._has_class_token
            )
        else:
            model = FeatureListNet(model, tuple(self.stage_indices), flatten_sequential=True)
        self.backbone = model
        widths = [get_backbone_info(name).widths[index] for index in self.stage_indices]
        self.head = MultiStageHead(widths * 2 if self._has_class_token else widths, class_count)

    def get_classifier(self) -> nn.Linear:
        """Return the final linear layer, as a timm model does."""
        return self.head

    def forward(self, x: Tensor) -> Tensor:
        class_tokens = []
        if isinstance(self.backbone, FeatureListNet):
            feature_maps = self.backbone(x)
        elif self._has_class_token:
            feature_maps, prefixes = zip(
                *self._compute_intermediates(x, norm=True, return_prefix_tokens=True), strict=True
            )
            class_tokens = [prefix[:, 0] for prefix in prefixes]
        else:
            feature_maps = self._compute_intermediates(x)
        pooled = [feature_map.mean(dim=(2, 3)) for feature_map in feature_maps] + class_tokens
        logits: Tensor = self.head(torch.cat([vector.float() for vector in pooled], dim=1))
        return logits

    def _compute_intermediates(self, x: Tensor, **options: bool) -> Any:
        return self.backbone.forward_intermediates(
            x, indices=self.stage_indices, stop_early=True, intermediates_only=True, **options
        )
