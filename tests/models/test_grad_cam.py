"""Grad-CAM heatmaps."""

import pytest
import torch

from automed.models.auto import AutoConfig
from automed.models.grad_cam import compute_grad_cam
from automed.models.network import Network
from automed.models.timm_model import TimmConfig
from automed.space.file import read_space
from automed.space.space import Space


def get_initial_config(space):
    return Space(read_space(space), {"pretrained": False}).initial_candidates[0].model


@pytest.mark.parametrize(
    "model",
    [
        *["effpcnet_placement", "scaleddensenet_compound", "shufflenet_attention"],
        *["lightcnn_activation", "cnmp_fusion", "hybrid", "timm_finetune", "auto"],
        AutoConfig(backbone="test_convnext", pretrained=False),
        TimmConfig(backbone="test_vit", pretrained=False),
    ],
)
def test_grad_cam_supports_every_family(model):
    torch.manual_seed(0)
    network = Network(get_initial_config(model) if isinstance(model, str) else model, 2, 64)
    images = torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8).expand(2, -1, -1, -1)
    heatmaps = compute_grad_cam(network, images, torch.tensor([0, 1]))
    assert heatmaps.shape[1] == heatmaps.shape[2] >= 4 and (heatmaps.min(), heatmaps.max()) == (
        0,
        1,
    )
    assert (
        not (heatmaps[0] * heatmaps[1]).gt(1e-3).any()
    )  # evidence for one class is against the other


def test_grad_cam_localizes_discriminative_region():
    network = Network(get_initial_config("lightcnn_activation"), 2, 32)
    pool = [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    network.body = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 4, 4, bias=False), *pool)
    network.body[0].weight.data = torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).repeat(1, 3, 4, 4)
    image = torch.zeros(1, 32, 32, 3, dtype=torch.uint8)
    image[:, 4:8, 24:28] = 255
    assert compute_grad_cam(network, image, torch.tensor([1]))[0].nonzero().tolist() == [[1, 6]]
