"""Grad-CAM (Selvaraju et al., 2017), for any network that has a spatial feature map."""

import math
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from automed.models.network import Network

_MIN_MAP_SIZES = (4, 2)  # in order of preference
# A transformer's last layers have no gradient from the class token to the patch tokens, so several
# layers are tried, from the last one backward.
_MAX_CANDIDATE_LAYERS = 40
_PREFIX_TOKEN_COUNTS = (1, 0, 5)  # a class token; none; a class token and four registers


@torch.enable_grad()
def compute_grad_cam(network: Network, images: Tensor, class_indices: Tensor) -> Tensor | None:
    """Return heatmaps (batch, height, width) in [0, 1], or None without a spatial feature map.

    `images` is uint8 (batch, height, width, 1 or 3), and `class_indices` (batch,) has the class to
    explain for each image. The heatmaps have the size of the feature map, not of the images.
    """
    if not network.has_backbone:
        return None
    outputs: list[Tensor] = []

    def record_output(module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.requires_grad and _get_map_size(output) > 1:
            outputs.append(output)

    with ExitStack() as hooks:
        for module in _iterate_layers(network.eval().body):
            hooks.enter_context(module.register_forward_hook(record_output))
        logits = network.compute_body_logits(network.resize_images(images))
    # The mean is subtracted because adding a constant to all logits changes no probability.
    margin = (logits.gather(1, class_indices[:, None]) - logits.mean(dim=1, keepdim=True)).sum()
    for min_size in _MIN_MAP_SIZES:
        activations = [output for output in reversed(outputs) if _get_map_size(output) >= min_size]
        activations = activations[:_MAX_CANDIDATE_LAYERS]
        if not activations:
            continue
        gradients = torch.autograd.grad(margin, activations, retain_graph=True, allow_unused=True)
        for activation, gradient in zip(activations, gradients, strict=True):
            if gradient is not None and _to_feature_map(gradient).any():
                weights = _to_feature_map(gradient).mean(dim=(2, 3), keepdim=True)
                heatmap = (weights * _to_feature_map(activation.detach())).sum(dim=1).relu()
                return heatmap / heatmap.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    return None


def _iterate_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield `module` and its descendants, but none inside attention, whose axes are not spatial."""
    yield module
    if "Attention" not in type(module).__name__:
        for child in module.children():
            yield from _iterate_layers(child)


def _get_map_size(output: Tensor) -> int:
    """Return the height of a square feature map or token grid, or 0 if `output` is neither."""
    if output.ndim == 4:
        return output.shape[2] if output.shape[2] in (output.shape[1], output.shape[3]) else 0
    if output.ndim == 3:
        for prefix_token_count in _PREFIX_TOKEN_COUNTS:
            patch_count = output.shape[1] - prefix_token_count
            if patch_count > 0 and math.isqrt(patch_count) ** 2 == patch_count:
                return math.isqrt(patch_count)
    return 0


def _to_feature_map(output: Tensor) -> Tensor:
    """Return (batch, channels, height, width), also from tokens or a channels-last tensor."""
    if output.ndim == 3:
        map_size = _get_map_size(output)
        output = output[:, -(map_size**2) :].unflatten(1, (map_size, map_size))
    elif output.shape[2] == output.shape[3]:
        return output
    return output.permute(0, 3, 1, 2)
