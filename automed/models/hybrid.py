"""The components of all five papers, on the one scalable backbone: ScaledDenseNet."""

from typing import Annotated

from pydantic import Field
from torch import nn

from automed.models.activations import ACTIVATIONS, Activation
from automed.models.effpcnet import PlacedBlocks
from automed.models.fusion import Fusion
from automed.models.scaleddensenet import ScaledDenseNetConfig
from automed.models.shufflenet import Attention

# Slot 0 follows the stem, and slot n follows dense block n.
HybridSlot = Annotated[int, Field(ge=0, le=4)]


class HybridConfig(ScaledDenseNetConfig, PlacedBlocks, Attention, Fusion):
    """ScaledDenseNet with inserted blocks, attention, a fusion head and a choice of activation."""

    m2c_slot: HybridSlot | None = 1
    repc_slot: HybridSlot | None = 2
    activation: Activation = "relu"
    reduction: Annotated[int, Field(ge=1)] = 4  # a dense layer adds only about 32 channels

    def _build_norm_activation(self, channels: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(channels), ACTIVATIONS[self.activation]()]

    def _build_growth_layer(self, in_channels: int, out_channels: int) -> nn.Module:
        def build_convolution(dilation: int) -> nn.Module:
            return nn.Conv2d(in_channels, out_channels, 3, 1, dilation, dilation, bias=False)

        return self.build_attention_layer(build_convolution, out_channels)

    def _build_inserted_blocks(self, slot: int, channels: int) -> list[tuple[str, nn.Module]]:
        return self.build_slot_blocks(slot, channels)
