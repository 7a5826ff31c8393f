"""The family of the `auto` space: a multi-stage timm backbone, or one of the papers' networks."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator
from torch import nn

from automed.models.backbones import get_pretrained_config
from automed.models.base import ModelConfig, Scaling
from automed.models.effpcnet import EffPCNetConfig
from automed.models.lightcnn import LightCNNConfig
from automed.models.multistage import MultiStageNetwork, get_backbone_info
from automed.models.scaleddensenet import ScaledDenseNetConfig
from automed.models.shufflenet import ShuffleNetConfig

_PAPER_CONFIGS: dict[str, ModelConfig] = {
    "effpcnet": EffPCNetConfig(),
    "scaleddensenet": ScaledDenseNetConfig(),
    "shufflenet": ShuffleNetConfig(attention="se"),
    "lightcnn": LightCNNConfig(),
}
_RESOLUTION_MULTIPLE = 16  # px; for a backbone without patches


class AutoConfig(ModelConfig):
    """A backbone that is fine-tuned, or frozen under a linear probe.

    `backbone` is a timm model or a paper's family. `depth` is the fraction of a timm model's stages
    that are kept, and `resolution_scale` multiplies the planned resolution.
    """

    min_probe_image_count: ClassVar[int] = 1024

    backbone: str = "efficientnet_b0.ra_in1k"
    depth: Annotated[float, Field(gt=0, le=1)] = 0.66
    mode: Literal["fine_tune", "probe"] = "fine_tune"
    resolution_scale: Annotated[float, Field(ge=0.25, le=4)] = 1.0

    @field_validator("backbone")
    @classmethod
    def _validate_backbone(cls, name: str) -> str:
        if name not in _PAPER_CONFIGS:
            get_pretrained_config(name)
        return name

    @property
    def backbone_name(self) -> str | None:
        paper_config = _PAPER_CONFIGS.get(self.backbone)
        return paper_config.backbone_name if paper_config else self.backbone

    @property
    def speed_group(self) -> str:
        return self.backbone

    @property
    def features_key(self) -> object:
        return self.backbone, self.depth

    @property
    def is_probe(self) -> bool:
        return self.mode == "probe"

    @property
    def scaling(self) -> Scaling:
        paper_config = _PAPER_CONFIGS.get(self.backbone)
        return paper_config.scaling if paper_config else "backbone"

    def get_training_defaults(self) -> dict[str, Any]:
        if self.backbone in _PAPER_CONFIGS or not self.pretrained:
            return {}
        # A head on every stage keeps the features stable while the batch norms adapt.
        return {
            "lr": 1e-3 if get_backbone_info(self.backbone).has_batch_norm else 2e-4,
            "freeze_norms": False,
        }

    def input_side(self, resolution: int) -> int:
        """Scale `resolution`, and round it to a multiple of a transformer's patch size."""
        patch_size = (
            None if self.backbone in _PAPER_CONFIGS else get_backbone_info(self.backbone).patch_size
        )
        if self.resolution_scale == 1 and not patch_size:
            return resolution
        multiple = patch_size or _RESOLUTION_MULTIPLE
        return multiple * max(2, round(resolution * self.resolution_scale / multiple))

    @classmethod
    def constrain(cls, settings: Mapping[str, Any], drawn: Collection[str]) -> dict[str, Any]:
        """Disable a sampled `resolution_scale` if `resolution` is set explicitly."""
        has_fixed_resolution = settings.get("resolution") and "resolution_scale" in drawn
        return {"resolution_scale": 1.0} if has_fixed_resolution else {}

    def unused(self) -> set[str]:
        return super().unused() | ({"depth", "mode"} if self.backbone in _PAPER_CONFIGS else set())

    def build(self, classes: int, resolution: int, *, load_weights: bool) -> nn.Module:
        if paper_config := _PAPER_CONFIGS.get(self.backbone):
            return paper_config.build(classes, resolution, load_weights=load_weights)
        if not get_backbone_info(self.backbone).widths:
            raise ValueError(f"timm lists no stages of {self.backbone}; use --space timm_finetune")
        return MultiStageNetwork(self.backbone, self.depth, classes, resolution, load_weights)
