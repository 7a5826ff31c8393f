"""Functions that the model tests share."""

import torch

from automed.models import FAMILIES
from automed.models.network import Network


def build_meta_network(family, class_count=7, resolution=224, **settings):
    """Build a network on the meta device, which allocates no weights."""
    with torch.device("meta"):
        return Network(FAMILIES[family](**settings), class_count, resolution).eval()


def list_output_shapes(layers, image_size):
    """Return (channels, height) of each layer's output, for a square RGB input."""
    x, output_shapes = torch.empty(1, 3, image_size, image_size, device="meta"), []
    for layer in layers:
        x = layer(x)
        output_shapes.append(tuple(x.shape[1:3]))
    return output_shapes
