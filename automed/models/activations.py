"""The activation functions that a search space can select."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

type Activation = Literal["relu", "elu", "gelu", "silu"]


class _VectorizedElu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        negative_part = x.clamp(max=0).float().exp_().sub_(1).to(x.dtype)
        output = negative_part.add_(x.relu())
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.elu_backward(gradient, 1, 1, 1, True, *ctx.saved_tensors)


class ELU(nn.ELU):
    """ELU with a faster CPU path. PyTorch's CPU kernel is slower than the adjacent convolutions."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or torch.onnx.is_in_onnx_export():
            return super().forward(input)
        output: Tensor = _VectorizedElu.apply(input)
        return output


ACTIVATIONS: dict[Activation, type[nn.Module]] = {
    "relu": nn.ReLU,
    "elu": ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}
