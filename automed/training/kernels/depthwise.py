"""Depthwise convolutions whose backward pass uses only oneDNN's fast kernels.

oneDNN falls back to a path up to 30 times slower for a kernel that is dilated, wider than three or
larger than the feature map, and for a stride in bf16.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

IntPair = tuple[int, int]

_MAX_FAST_KERNEL_WIDTH = 3


def apply_depthwise_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: IntPair,
    padding: IntPair,
    dilation: IntPair,
) -> Tensor | None:
    """Convolve `x` (batch, channels, height, width). Return None for an unsupported dilation."""
    if dilation == (2, 2):
        expanded_weight = weight.new_zeros(
            *weight.shape[:2], *(2 * size - 1 for size in weight.shape[2:])
        )
        expanded_weight[:, :, ::2, ::2] = weight
        weight = expanded_weight
    elif dilation != (1, 1):  # the expanded kernel would be mostly zeros
        return None
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        x, weight, bias = (t if t is None else t.to(dtype) for t in (x, weight, bias))  # type: ignore[assignment]
    result: Tensor = _Depthwise.apply(x, weight, bias, stride, padding)
    return result


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: IntPair, padding: IntPair
    ) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding
        return torch.conv2d(x, weight, bias, stride, padding, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        (x, weight), (stride, pad) = ctx.saved_tensors, ctx.geometry
        grad_output = grad_output.contiguous(memory_format=torch.channels_last)
        needs_x_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad[:3]
        return (
            _compute_input_gradient(grad_output, x, weight, stride, pad) if needs_x_grad else None,
            _compute_weight_gradient(grad_output, x, weight, stride, pad)
            if needs_weight_grad
            else None,
            grad_output.sum((0, 2, 3)) if needs_bias_grad else None,
            None,
            None,
        )


def _compute_input_gradient(
    grad_output: Tensor, x: Tensor, weight: Tensor, stride: IntPair, pad: IntPair
) -> Tensor:
    if stride == (1, 1):
        return _compute_gradient(0, grad_output, x, weight, stride, pad)
    shape_template = torch.empty_like(x, dtype=torch.float32)
    return _compute_gradient(
        0, grad_output.float(), shape_template, weight.float(), stride, pad
    ).to(x.dtype)


def _compute_weight_gradient(
    grad_output: Tensor, x: Tensor, weight: Tensor, stride: IntPair, pad: IntPair
) -> Tensor:
    """Compute a wide kernel's gradient in groups of `_MAX_FAST_KERNEL_WIDTH` columns."""
    height, width = weight.shape[2:]
    if width <= min(_MAX_FAST_KERNEL_WIDTH, x.shape[3]) and height <= x.shape[2]:
        return _compute_gradient(1, grad_output, x, weight, stride, pad)
    column_gradients, last_offset = [], (grad_output.shape[3] - 1) * stride[1]
    padded = F.pad(x, (pad[1], pad[1], pad[0], pad[0]))
    for group_index, columns in enumerate(weight.split(_MAX_FAST_KERNEL_WIDTH, dim=3)):
        input_columns = padded.narrow(
            3, group_index * _MAX_FAST_KERNEL_WIDTH, last_offset + columns.shape[3]
        )
        input_columns = input_columns.contiguous(memory_format=torch.channels_last)
        column_gradients.append(
            _compute_gradient(1, grad_output, input_columns, columns.contiguous(), stride, (0, 0))
        )
    return torch.cat(column_gradients, dim=3)


def _compute_gradient(
    argument_index: int,
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: IntPair,
    pad: IntPair,
) -> Tensor:
    """Return the gradient of `x` if `argument_index` is 0, and of `weight` if it is 1."""
    output_mask = [argument_index == 0, argument_index == 1, False]
    gradient: Tensor = torch.ops.aten.convolution_backward(
        grad_output, x, weight, None, stride, pad, (1, 1), False, (0, 0), len(weight), output_mask
    )[argument_index]
    return gradient
