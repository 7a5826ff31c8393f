"""Converting a trained model to an equivalent one with fewer layers."""

from collections import Counter
from typing import Any, cast

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from timm.utils import reparameterize_model
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from automed.models.ensemble import Model, list_networks
from automed.models.network import Network

# Exact types: a subclass may standardize its weights, or do more than normalize.
_CONVOLUTION_TYPES = (nn.Conv2d, Conv2dSame)
_NORM_TYPES = (nn.BatchNorm2d, BatchNormAct2d)


def reparameterize[AnyModel: Model](model: AnyModel) -> AnyModel:
    """Return a copy for inference, with parallel branches fused and batch norms folded.

    A block defines its own fusion with a `fuse` or `reparameterize` method, as timm's blocks do.
    """
    fused = cast(AnyModel, reparameterize_model(model.eval()).eval())
    for network in list_networks(fused):
        for conv_name, norm_name in _find_foldable_pairs(network):
            conv, norm = network.get_submodule(conv_name), network.get_submodule(norm_name)
            assert isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
            network.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
            network.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
    fused.eval().requires_grad_(False)
    return fused


def _find_foldable_pairs(network: Network) -> list[tuple[str, str]]:
    """Return (convolution name, norm name) wherever a batch norm is a convolution's only consumer.

    The pairs are read from the autograd graph of a forward pass, so any architecture works.
    """
    names = {
        module: name
        for name, module in network.named_modules()
        if type(module) in _CONVOLUTION_TYPES + _NORM_TYPES
    }
    call_counts: Counter[nn.Module] = Counter()
    conv_by_node: dict[Any, nn.Module] = {}  # by the autograd node of its output
    input_node_by_norm: dict[nn.Module, Any] = {}

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        call_counts[module] += 1
        if type(module) in _CONVOLUTION_TYPES:
            conv_by_node[output.grad_fn] = module
        elif module.running_mean is not None:
            input_node_by_norm[module] = inputs[0].grad_fn

    hooks = [module.register_forward_hook(record_call) for module in names]
    scaled = network.mean.new_zeros(1, 3, network.resolution, network.resolution)
    with torch.enable_grad():
        consumer_counts = _count_consumers(network.compute_body_logits(scaled.requires_grad_()))
    for hook in hooks:
        hook.remove()
    pairs = []
    for norm, node in input_node_by_norm.items():
        conv = conv_by_node.get(node)
        if (
            conv is not None
            and consumer_counts[node] == call_counts[norm] == call_counts[conv] == 1
        ):
            pairs.append((names[conv], names[norm]))
    return pairs


def _count_consumers(output: Tensor) -> Counter[Any]:
    """Return the number of consumers of each node in the autograd graph of `output`."""
    consumer_counts: Counter[Any] = Counter()
    pending_nodes: list[Any] = [output.grad_fn]
    while pending_nodes:
        for node, _ in pending_nodes.pop().next_functions:
            consumer_counts[node] += 1
            if node is not None and consumer_counts[node] == 1:
                pending_nodes.append(node)
    return consumer_counts
