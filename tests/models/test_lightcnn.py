"""The lightweight CNN, against the sizes in its paper."""

import pytest
import torch

from automed.models import FAMILIES
from automed.models.network import Network
from tests.helpers import count_module_parameters
from tests.models.helpers import build_meta_network, list_output_shapes


def test_output_shapes_and_keras_parameter_count():
    network = build_meta_network("lightcnn", resolution=28)
    assert list_output_shapes(network.body, 28)[1:4] == [(64, 13), (128, 5), (256, 1)]
    statistics = [buffer for name, buffer in network.body.named_buffers() if "running" in name]
    assert (
        count_module_parameters(network) + sum(buffer.numel() for buffer in statistics) == 472_199
    )


@pytest.mark.parametrize(("channels", "ignored_channel"), [("RG", 2), ("rb", 1), ("GB", 0)])
def test_unselected_channel_is_ignored(channels, ignored_channel):
    network = Network(FAMILIES["lightcnn"](channels=channels), 3, 28).eval()
    pixels = torch.randint(256, (2, 28, 28, 3), dtype=torch.uint8)
    for channel in range(3):
        zeroed_pixels = pixels.index_fill(3, torch.tensor([channel]), 0)
        assert torch.equal(network(zeroed_pixels), network(pixels)) == (channel == ignored_channel)
