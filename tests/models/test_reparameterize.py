"""Branch fusion and batch norm folding."""

import pytest
import torch
from torch import nn

from automed.exporting.onnx_export import check_onnx_parity, write_onnx
from automed.models.effpcnet import EffPCNetConfig
from automed.models.network import Network
from automed.models.reparameterize import reparameterize
from automed.models.timm_model import TimmConfig
from tests.helpers import count_module_parameters, randomize_norm_layers


def test_effpcnet_fusion_is_exact_and_removes_all_norms():
    network = randomize_norm_layers(Network(EffPCNetConfig(), 7, 32)).double()
    fused = reparameterize(network)
    blocks, fused_blocks = network.body.blocks, fused.body.blocks
    assert count_module_parameters(blocks.m2c) == 33_552
    assert count_module_parameters(fused_blocks.m2c) == 33_360
    assert count_module_parameters(blocks.repc) == 174_624
    assert count_module_parameters(fused_blocks.repc) == 171_424
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fused.modules())
    for name, width in (("m2c", 64), ("repc", 128)):
        x = torch.randn(2, width, 13, 13, dtype=torch.float64)
        expected, actual = blocks.get_submodule(name)(x), fused_blocks.get_submodule(name)(x)
        torch.testing.assert_close(actual, expected, atol=1e-12, rtol=0)
    images = torch.rand(2, 3, 32, 32, dtype=torch.float64)
    torch.testing.assert_close(
        fused.compute_body_logits(images), network.compute_body_logits(images), atol=1e-10, rtol=0
    )


@pytest.mark.parametrize(
    ("backbone", "has_remaining_norms"),
    [
        ("resnet18", False),
        ("repvgg_a0", False),
        ("mobileone_s0", False),
        ("repghostnet_050", False),
        ("mobilenetv3_small_050", False),
        ("densenet121", True),  # its norms follow concatenations, not convolutions
        ("test_convnext", False),
        ("test_vit", False),
        ("regnety_002", False),
        ("fasternet_t0", False),
        ("swin_tiny_patch4_window7_224", False),
        ("mixer_s32_224", False),
    ],
)
def test_timm_models_fuse_and_export(backbone, has_remaining_norms, tmp_path):
    network = randomize_norm_layers(Network(TimmConfig(backbone=backbone), 3, 64))
    fused = reparameterize(network)
    assert (
        any(isinstance(layer, nn.BatchNorm2d) for layer in fused.modules()) == has_remaining_norms
    )
    pixels = torch.randint(256, (5, 28, 28, 1), dtype=torch.uint8)
    torch.testing.assert_close(fused(pixels), network(pixels), atol=1e-4, rtol=1e-3)
    write_onnx(fused, (28, 28, 1), ["a", "b", "c"], tmp_path / "model.onnx")
    assert check_onnx_parity(network, tmp_path / "model.onnx", pixels.numpy()) < 1e-4


def test_convolution_with_two_consumers_is_not_folded():
    class SkipAroundNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)

        def forward(self, x):
            conv_output = self.conv(x)
            return (self.norm(conv_output) + conv_output).mean(dim=(2, 3))

    network = Network(TimmConfig(backbone="test_resnet"), 2, 32)
    network.body = randomize_norm_layers(SkipAroundNorm())
    pixels = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    torch.testing.assert_close(reparameterize(network)(pixels), network(pixels))
