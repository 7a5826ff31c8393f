"""Eff-PCNet: EfficientNetV2-S with an M2C and a Rep-C block inserted between its stages.

Yue, Liu and Li, Applied Sciences 13(16):9226, 2023, doi:10.3390/app13169226.
"""

from collections import OrderedDict
from typing import Annotated, Literal, cast

import torch
from pydantic import AfterValidator, Field, PositiveFloat, ValidationInfo, field_validator
from timm.layers import SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from automed.models.backbones import create_backbone
from automed.models.base import InsertedBlock, ModelConfig

# The channel count at each slot. Slot 0 follows the stem, and slot n follows stage n.
SLOT_WIDTHS = (24, 24, 48, 64, 128, 160, 256)


def _validate_odd_size(kernel_size: int) -> int:
    if kernel_size % 2 == 0:
        raise ValueError("a kernel size must be odd")
    return kernel_size


Slot = Annotated[int, Field(ge=0, lt=len(SLOT_WIDTHS))]
KernelSize = Annotated[int, Field(ge=1, le=31), AfterValidator(_validate_odd_size)]


class PlacedBlocks(ModelConfig):
    """The settings of the M2C and Rep-C blocks, for any backbone with insertion slots."""

    m2c_slot: Slot | None = 3
    repc_slot: Slot | None = 4
    order: Literal["m2c_first", "repc_first"] | None = Field(None, validate_default=True)

    m2c_share: Annotated[float, Field(gt=0, le=1)] = 0.375
    m2c_square_kernel: KernelSize = 3
    m2c_band_kernel: KernelSize = 11
    m2c_mlp_ratio: Annotated[int, Field(ge=0)] = 4
    repc_hidden_ratio: Annotated[int, Field(ge=1)] = 4
    repc_se_ratio: PositiveFloat = 0.25

    @field_validator("order")
    @classmethod
    def _normalize_order(cls, order: str | None, info: ValidationInfo) -> str | None:
        """Keep `order` only if both blocks are in the same slot."""
        slot = info.data.get("m2c_slot")
        is_same_slot = slot is not None and slot == info.data.get("repc_slot")
        return (order or "m2c_first") if is_same_slot else None

    def unused(self) -> set[str]:
        unused = super().unused()
        if self.order is None:
            unused |= {"order"}
        if self.m2c_slot is None:
            unused |= {"m2c_share", "m2c_square_kernel", "m2c_band_kernel", "m2c_mlp_ratio"}
        if self.repc_slot is None:
            unused |= {"repc_hidden_ratio", "repc_se_ratio"}
        return unused

    def build_slot_blocks(self, slot: int, channels: int) -> list[tuple[str, nn.Module]]:
        """Return (name, module) of the blocks in `slot`, in order, for `channels` channels."""
        blocks: list[tuple[str, nn.Module]] = []
        if slot == self.m2c_slot:
            arguments = (channels, self.m2c_share, self.m2c_square_kernel, self.m2c_band_kernel)
            if self.m2c_mlp_ratio:
                blocks.append(("m2c", M2C(*arguments, self.m2c_mlp_ratio)))
            else:
                blocks.append(("m2c", DepthwiseMixer(*arguments)))
        if slot == self.repc_slot:
            blocks.append(("repc", RepC(channels, self.repc_hidden_ratio, self.repc_se_ratio)))
        return blocks[::-1] if self.order == "repc_first" else blocks


class EffPCNetConfig(PlacedBlocks):
    """EfficientNetV2-S with the two blocks. The defaults are the paper's placement."""

    @property
    def backbone_name(self) -> str:
        return "tf_efficientnetv2_s.in21k_ft_in1k"

    def build(self, classes: int, resolution: int, *, load_weights: bool) -> nn.Module:
        model = create_backbone(self.backbone_name, classes, resolution, load_weights=load_weights)
        stages = cast(nn.Sequential, model.blocks)
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for slot, width in enumerate(SLOT_WIDTHS):
            if slot:
                layers[f"stage{slot}"] = stages[slot - 1]
            layers.update(self.build_slot_blocks(slot, width))
        model.blocks = nn.Sequential(layers)
        return model


class MixerBase(InsertedBlock):
    """Square, wide and tall depthwise kernels, each on a third of `fraction` of the channels."""

    def __init__(
        self, channels: int, fraction: float, square_kernel: int, band_kernel: int
    ) -> None:
        super().__init__()
        branch_channels = max(1, int(channels * fraction / 3 + 1e-9))
        self.split_sizes = [branch_channels] * 3 + [channels - 3 * branch_channels]
        self.square = _build_depthwise_conv(
            branch_channels, square_kernel, square_kernel, bias=True
        )
        self.wide = _build_depthwise_conv(branch_channels, 1, band_kernel, bias=True)
        self.tall = _build_depthwise_conv(branch_channels, band_kernel, 1, bias=True)

    def apply_kernels(self, x: Tensor) -> Tensor:
        """Convolve `x`, (batch, channels, height, width). The remaining channels pass through."""
        square, wide, tall, identity = torch.split(x, self.split_sizes, dim=1)
        return torch.cat([self.square(square), self.wide(wide), self.tall(tall), identity], dim=1)


class DepthwiseMixer(MixerBase):
    """M2C as the paper's text describes it: only the kernels, initialized to the identity."""

    def __init__(
        self, channels: int, fraction: float, square_kernel: int, band_kernel: int
    ) -> None:
        super().__init__(channels, fraction, square_kernel, band_kernel)
        for conv in (self.square, self.wide, self.tall):
            nn.init.dirac_(conv.weight, groups=conv.groups)
            nn.init.zeros_(conv.get_parameter("bias"))

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_kernels(x)

    def get_gates(self) -> list[nn.Parameter]:
        return []


class M2C(MixerBase):
    """A residual block of the depthwise kernels, a batch norm, an MLP and a learned scale."""

    def __init__(
        self,
        channels: int,
        fraction: float = 0.375,
        square_kernel: int = 3,
        band_kernel: int = 11,
        mlp_ratio: int = 4,
    ) -> None:
        super().__init__(channels, fraction, square_kernel, band_kernel)
        self.norm: nn.Module = nn.BatchNorm2d(channels)
        self.expand = nn.Conv2d(channels, mlp_ratio * channels, 1)
        self.project = nn.Conv2d(mlp_ratio * channels, channels, 1)
        self.scale: nn.Parameter | None = nn.Parameter(torch.full((channels,), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = self.project(F.gelu(self.expand(self.norm(self.apply_kernels(x)))))
        if self.scale is not None:
            residual = residual * self.scale.to(residual.dtype).view(-1, 1, 1)
        return x + residual

    def get_gates(self) -> list[nn.Parameter]:
        return [self.get_parameter("scale")]

    @torch.no_grad()
    def reparameterize(self) -> None:
        """Fold the batch norm into the first 1x1 convolution, and the scale into the second."""
        norm, expand, project = self.norm, self.expand, self.project
        assert isinstance(norm, nn.BatchNorm2d) and self.scale is not None
        assert norm.running_mean is not None and norm.running_var is not None
        assert expand.bias is not None and project.bias is not None
        gain = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        expand.bias.add_(expand.weight.flatten(1) @ (norm.bias - gain * norm.running_mean))
        expand.weight.mul_(gain.view(1, -1, 1, 1))
        project.weight.mul_(self.scale.view(-1, 1, 1, 1))
        project.bias.mul_(self.scale)
        self.norm, self.scale = nn.Identity(), None


class RepC(InsertedBlock):
    """A RepGhost-style residual bottleneck: expansion, squeeze-and-excitation, projection."""

    def __init__(self, channels: int, hidden_ratio: int = 4, se_ratio: float = 0.25) -> None:
        super().__init__()
        hidden_channels = hidden_ratio * channels
        self.widen = _build_rep_unit(channels, hidden_channels, nn.ReLU, gain=1)
        self.excite = SqueezeExcite(hidden_channels, rd_channels=max(1, int(se_ratio * channels)))
        self.narrow = _build_rep_unit(hidden_channels, channels, nn.Identity, gain=0)

    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = self.narrow(self.excite(self.widen(x)))
        return x + residual

    def get_gates(self) -> list[nn.Parameter]:
        return [
            self.narrow.get_parameter(f"3.{norm}.weight") for norm in ("main_norm", "side_norm")
        ]


class RepBranches(nn.Module):
    """Parallel depthwise 3x3 and 1x1 convolutions, whose batch norm weights start at `gain`."""

    def __init__(self, channels: int, gain: float) -> None:
        super().__init__()
        self.main, self.main_norm = _build_depthwise_conv(channels, 3, 3), nn.BatchNorm2d(channels)
        self.side, self.side_norm = _build_depthwise_conv(channels, 1, 1), nn.BatchNorm2d(channels)
        nn.init.constant_(self.main_norm.weight, gain)
        nn.init.constant_(self.side_norm.weight, gain)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.main_norm(self.main(x)) + self.side_norm(self.side(x))
        return output

    @torch.no_grad()
    def fuse(self) -> nn.Conv2d:
        """Return one 3x3 convolution that equals this module in eval mode."""
        main_conv = fuse_conv_bn_eval(self.main, self.main_norm)
        side_conv = fuse_conv_bn_eval(self.side, self.side_norm)
        assert main_conv.bias is not None and side_conv.bias is not None
        main_conv.weight.add_(F.pad(side_conv.weight, (1, 1, 1, 1)))
        main_conv.bias.add_(side_conv.bias)
        return main_conv


def _build_rep_unit(
    in_channels: int, out_channels: int, activation: type[nn.Module], gain: float
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        activation(),
        RepBranches(out_channels, gain),
        activation(),
    )


def _build_depthwise_conv(channels: int, height: int, width: int, bias: bool = False) -> nn.Conv2d:
    padding = (height // 2, width // 2)
    return nn.Conv2d(channels, channels, (height, width), 1, padding, groups=channels, bias=bias)
