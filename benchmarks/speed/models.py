"""The models of the training-step and exported-model benchmarks, at a small and a large input."""

from collections.abc import Iterator
from typing import NamedTuple

from automed.models import FAMILIES
from automed.models.base import ModelConfig

CLASS_COUNT = 7
# (name, family, settings, small resolution, large resolution)
_MODELS: list[tuple[str, str, dict, int | None, int]] = [
    ("Eff-PCNet", "effpcnet", {}, 64, 224),
    ("ScaledDenseNet", "scaleddensenet", {}, 64, 224),
    ("ShuffleNet with SK", "shufflenet", {"attention": "sk"}, 64, 224),
    ("Lightweight CNN", "lightcnn", {}, 28, 224),
    ("CNMP's coding network", "cnmp", {"trunk": "coding_network"}, None, 140),  # a fixed size
    ("ResNet-18", "timm", {}, 64, 224),
]


class ModelCase(NamedTuple):
    """A model with random weights, and its input size in pixels."""

    name: str
    config: ModelConfig
    resolution: int


def iterate_cases(large_inputs: bool, name_filter: str) -> Iterator[ModelCase]:
    """Yield the cases of one input size whose name contains `name_filter`, ignoring case."""
    for model_name, family, settings, small_resolution, large_resolution in _MODELS:
        resolution = large_resolution if large_inputs else small_resolution
        name = f"{model_name}, {resolution} px"
        if resolution and name_filter.lower() in name.lower():
            yield ModelCase(name, FAMILIES[family](pretrained=False, **settings), resolution)
