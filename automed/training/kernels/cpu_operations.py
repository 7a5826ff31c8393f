"""Equivalent, faster implementations of operations that PyTorch runs slowly on a CPU."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from automed.training.kernels.depthwise import IntPair, apply_depthwise_conv

_MAX_POSITIONS_PER_FILTER = 4  # output positions in a whole batch
# With AVX-512, fp32 convolutions may have wider kernels than matrix products do.
_MAX_POSITIONS_PER_FILTER_FP32 = 1 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 0
_MAX_TOKENS = 300  # with more, the attention matrices take too much memory


def use_cpu_kernels(device: torch.device) -> AbstractContextManager[object]:
    """Return a context that substitutes these implementations. It does nothing on a GPU."""
    return CpuKernelMode() if device.type == "cpu" else nullcontext()


class CpuKernelMode(TorchFunctionMode):
    """Intercepts every torch call in the block, so models need no changes."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        implementation, kwargs = _IMPLEMENTATIONS.get(func), kwargs or {}
        result = implementation(*args, **kwargs) if implementation else None
        return func(*args, **kwargs) if result is None else result


# Each implementation returns None for a call that it does not improve.


def _apply_convolution(x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    # nn.Conv2d's call: all positional, with pairs for stride and padding.
    if (
        kwargs
        or len(args) != 6
        or any(type(pair) is not tuple for pair in args[2:5])
        or x.ndim != 4
    ):
        return None
    weight, bias, stride, padding, dilation, groups = args
    if 1 < groups == x.shape[1] == len(weight):
        return apply_depthwise_conv(x, weight, bias, stride, padding, dilation)
    if groups != 1 or dilation != (1, 1):
        return None
    max_positions: float = _MAX_POSITIONS_PER_FILTER_FP32
    if torch.is_autocast_enabled("cpu"):
        max_positions = (
            math.inf if _is_pointwise(weight, stride, padding) else _MAX_POSITIONS_PER_FILTER
        )
    if x.numel() // x.shape[1] > max_positions * len(weight) * stride[0] * stride[1]:
        return None
    return _convolve_as_linear(x, weight, bias, stride, padding)


def _is_pointwise(weight: Tensor, stride: IntPair, padding: IntPair) -> bool:
    return (weight.shape[2:], stride, padding) == ((1, 1), (1, 1), (0, 0))


def _convolve_as_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: IntPair, padding: IntPair
) -> Tensor:
    """Convolve by im2col: on small maps, oneDNN spends most of its time reordering the weights."""
    (height, width), pixels = weight.shape[2:], x.permute(0, 2, 3, 1)
    if not _is_pointwise(weight, stride, padding):
        padded = F.pad(pixels, (0, 0, padding[1], padding[1], padding[0], padding[0]))
        pixel_indices = torch.arange(padded[0, ..., 0].numel()).view(padded.shape[1:3])
        windows = pixel_indices.unfold(0, height, stride[0]).unfold(1, width, stride[1])
        pixels = padded.flatten(1, 2).index_select(1, windows.flatten())
        pixels = pixels.view(len(x), *windows.shape[:2], -1)
    return F.linear(pixels, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def _compute_spatial_mean(
    x: Tensor, dim: object = None, keepdim: bool = False, **kwargs: Any
) -> Tensor | None:
    """Average by a sum: the gradient of `mean` is not channels-last, which slows earlier layers."""
    if kwargs or x.ndim != 4 or not isinstance(dim, tuple | list):
        return None
    if sorted(axis % 4 for axis in dim) != [2, 3]:
        return None
    return x.sum((2, 3), keepdim) / (x.shape[2] * x.shape[3])


def _apply_global_pooling(input: Tensor, output_size: object) -> Tensor | None:
    return (
        _compute_spatial_mean(input, (2, 3), keepdim=True) if output_size in (1, (1, 1)) else None
    )


def _apply_attention(*tensors: Tensor, dropout_p: float = 0, **kwargs: Any) -> Tensor | None:
    """Compute attention explicitly: in bf16, the fused kernel takes three times as long."""
    has_default_options = not dropout_p and all(
        value is None or value is False for value in kwargs.values()
    )
    if not (has_default_options and len(tensors) == 3 and torch.is_autocast_enabled("cpu")):
        return None
    query, key, value = tensors
    if key.shape[-2] > _MAX_TOKENS:
        return None
    scores: Tensor = (query * query.shape[-1] ** -0.5) @ key.transpose(-2, -1)
    return scores.softmax(dim=-1) @ value


_IMPLEMENTATIONS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    torch.conv2d: _apply_convolution,
    Tensor.mean: _compute_spatial_mean,
    F.adaptive_avg_pool2d: _apply_global_pooling,
    F.scaled_dot_product_attention: _apply_attention,
}
