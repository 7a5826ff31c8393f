"""Any classifier in timm, by name."""

from pydantic import field_validator
from torch import nn

from automed.models.backbones import create_backbone, get_pretrained_config
from automed.models.base import ModelConfig


class TimmConfig(ModelConfig):
    """`backbone` is a timm model name, optionally with the tag of its pretrained weights."""

    backbone: str = "resnet18.a1_in1k"

    @field_validator("backbone")
    @classmethod
    def _validate_backbone(cls, name: str) -> str:
        get_pretrained_config(name)
        return name

    @property
    def backbone_name(self) -> str:
        return self.backbone

    def build(self, classes: int, resolution: int, *, load_weights: bool) -> nn.Module:
        return create_backbone(self.backbone, classes, resolution, load_weights=load_weights)
