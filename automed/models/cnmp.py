"""CNMP: a backbone's deep features, fused with texture and color statistics.

Lai and Deng, Computational Intelligence and Neuroscience, 2018, doi:10.1155/2018/2061516.
"""

from collections import OrderedDict

from pydantic import field_validator
from torch import nn

from automed.models.backbones import create_backbone, get_pretrained_config
from automed.models.base import Scaling
from automed.models.fusion import Fusion

CODING_NETWORK = "coding_network"
_CODING_RESOLUTION = 140  # px; the output of the last convolution must be 1x1
# Output channels, kernel size, and whether a max pool follows.
_CODING_LAYERS = (
    (32, 11, False),
    (32, 11, True),
    (64, 9, True),
    (128, 8, False),
    (256, 9, False),
    (256, 8, False),
)


class CNMPConfig(Fusion):
    """`trunk` names the backbone: a timm model, or the paper's own `coding_network`."""

    trunk: str = "resnet18.a1_in1k"

    @field_validator("trunk")
    @classmethod
    def _validate_backbone(cls, name: str) -> str:
        if name != CODING_NETWORK:
            get_pretrained_config(name)
        return name

    @property
    def backbone_name(self) -> str | None:
        return None if self.trunk == CODING_NETWORK else self.trunk

    @property
    def scaling(self) -> Scaling:
        return "backbone" if self.backbone_name else "centred"

    @property
    def resolutions(self) -> tuple[int, ...]:
        return super().resolutions if self.backbone_name else (_CODING_RESOLUTION,)

    def input_side(self, resolution: int) -> int:
        return resolution if self.backbone_name else _CODING_RESOLUTION

    def build(self, classes: int, resolution: int, *, load_weights: bool) -> nn.Module:
        if self.backbone_name:
            return create_backbone(self.trunk, classes, resolution, load_weights=load_weights)
        features, in_channels = nn.Sequential(), 3
        for out_channels, kernel_size, has_pooling in _CODING_LAYERS:
            convolution = nn.Conv2d(in_channels, out_channels, kernel_size)
            features.extend([convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)])
            if has_pooling:
                features.append(nn.MaxPool2d(5, 2))
            in_channels = out_channels
        features.append(nn.Flatten())
        return nn.Sequential(
            OrderedDict(features=features, classifier=nn.Linear(in_channels, classes))
        )
