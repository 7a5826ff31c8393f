"""A model's parameter, MAC and activation counts, measured on the network itself."""

from contextlib import ExitStack
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from automed.models.base import ModelConfig
from automed.models.network import Network


class ModelComplexity(NamedTuple):
    """The size of a model, and the cost of one prediction."""

    parameter_count: int
    macs: int  # multiply-accumulates of convolutions and matrix products, for one image
    activation_count: int  # layer output elements for one image, which training keeps in memory


def measure_complexity(module: nn.Module, image: Tensor) -> ModelComplexity:
    """Run `module` on `image`, a batch of one, and count. Leaves `module` in eval mode."""
    output_sizes: list[int] = []

    def record_output_size(_module: nn.Module, _inputs: object, output: object) -> None:
        output_sizes.append(output.numel() if isinstance(output, Tensor) else 0)

    with ExitStack() as hooks, torch.no_grad(), FlopCounterMode(display=False) as flop_counter:
        for layer in module.modules():
            if next(layer.parameters(recurse=False), None) is not None:
                hooks.enter_context(layer.register_forward_hook(record_output_size))
        module.eval()(image)
    parameter_count = sum(parameter.numel() for parameter in module.parameters())
    return ModelComplexity(parameter_count, flop_counter.get_total_flops() // 2, sum(output_sizes))


@cache
def count_parameters(config: ModelConfig, class_count: int, resolution: int) -> int:
    """Return the parameter count. This is several times faster than `compute_model_complexity`."""
    network = _build_meta_network(config, class_count, resolution)
    return sum(parameter.numel() for parameter in network.parameters())


@cache
def compute_model_complexity(
    config: ModelConfig, class_count: int, resolution: int
) -> ModelComplexity:
    """Return the complexity of one prediction at `resolution` px, summed over all its patches."""
    with torch.device("meta"):
        image = torch.empty(1, resolution, resolution, 3, dtype=torch.uint8)
        return measure_complexity(_build_meta_network(config, class_count, resolution), image)


@lru_cache(maxsize=1)
def _build_meta_network(config: ModelConfig, class_count: int, resolution: int) -> Network:
    """Build on the meta device, which allocates no memory for the weights."""
    with torch.device("meta"):
        return Network(config, class_count, resolution).requires_grad_(False)
