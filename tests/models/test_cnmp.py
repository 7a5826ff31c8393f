"""CNMP's coding network and patch averaging."""

import pytest
import torch
from torch import nn

from automed.models.cnmp import CNMPConfig
from automed.models.network import Network
from tests.models.helpers import build_meta_network, list_output_shapes


def test_coding_network_output_shapes():
    layers = build_meta_network("cnmp", trunk="coding_network").body.features
    layer_shapes = zip(layers, list_output_shapes(layers, 140), strict=True)
    shapes = [shape for layer, shape in layer_shapes if isinstance(layer, nn.Conv2d | nn.MaxPool2d)]
    expected = [(32, 130), (32, 120), (32, 58), (64, 50), (64, 23), (128, 16), (256, 8), (256, 1)]
    assert shapes == expected


@pytest.mark.parametrize("first_patch", ["whole", "centre"])
def test_prediction_averages_patch_probabilities(first_patch):
    config = CNMPConfig(
        trunk="test_resnet", pretrained=False, patch_size=0.5, patches=4, first_patch=first_patch
    )
    network = Network(config, 3, 32).eval()
    whole_image_network = Network(
        config.model_copy(update={"patch_size": 1, "patches": 1}), 3, 32
    ).eval()
    network.body.fc.weight.data *= 100
    whole_image_network.load_state_dict(network.state_dict())
    images = torch.randint(256, (2, 40, 40, 3), dtype=torch.uint8)
    corners = [(10, 10), (5, 1), (0, 13), (15, 4)]
    patch_probabilities = [
        whole_image_network(images[:, y : y + 20, x : x + 20]).softmax(dim=1) for y, x in corners
    ]
    if first_patch == "whole":
        patch_probabilities[0] = whole_image_network(images).softmax(dim=1)
    torch.testing.assert_close(
        network(images).softmax(dim=1), torch.stack(patch_probabilities).mean(dim=0)
    )
