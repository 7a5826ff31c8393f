"""The CPU kernels, compared with PyTorch's own implementations."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from automed.models.effpcnet import EffPCNetConfig
from automed.training.device import autocast
from automed.training.kernels.cpu_operations import use_cpu_kernels
from automed.training.loop import create_network

CPU = torch.device("cpu")


def assert_kernels_match_torch(compute, inputs, precision):
    results = []
    for mode in (nullcontext(), use_cpu_kernels(CPU)):
        with autocast(CPU, precision), mode:
            output = compute()
        results.append([output, *torch.autograd.grad(output.float().square().mean(), inputs)])
    tolerance = 1e-5 if precision == "fp32" else 3e-2
    for expected, actual in zip(*results, strict=True):
        torch.testing.assert_close(
            actual, expected, atol=tolerance * expected.abs().max().item(), rtol=0
        )


@given(
    kernel=st.sampled_from([1, 2, 3, 5, 7, (1, 11), (11, 1)]),
    stride=st.sampled_from([1, 2, (1, 2)]),
    dilation=st.sampled_from([1, 1, 2, 3]),
    groups=st.sampled_from([1, 4, 16, 16]),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    bias=st.booleans(),
    precision=st.sampled_from(["fp32", "bf16", "fp16"]),
)
@settings(max_examples=200)
def test_convolution_matches_torch(kernel, stride, dilation, groups, size, bias, precision):
    torch.manual_seed(0)
    padding = tuple(dilation * (length // 2) for length in np.broadcast_to(kernel, 2).tolist())
    conv = torch.nn.Conv2d(16, 16, kernel, stride, padding, dilation, groups, bias)
    x = torch.randn(3, 16, *size, requires_grad=True)
    assert_kernels_match_torch(lambda: conv(x), [x, *conv.parameters()], precision)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.mean((2, 3), keepdim=True),
        lambda x: x.mean(dim=[-2, -1]),
        lambda x: x.mean(1),
        lambda x: x.mean(),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.AdaptiveAvgPool2d(2),
        lambda x: F.conv2d(x, x[:2, :, :3, :3], padding="same"),
        lambda x: F.scaled_dot_product_attention(x, x.flip(2), x.flip(3), attn_mask=None),
        lambda x: F.scaled_dot_product_attention(x, x.flip(2), x, is_causal=True),
        lambda x: F.scaled_dot_product_attention(x, x.flip(2), x, scale=0.1),
        lambda x: F.scaled_dot_product_attention(x, x.flip(2), x, x[..., :5]),
    ],
)
def test_pooling_and_attention_match_torch(compute, precision):
    torch.manual_seed(0)
    x = torch.randn(4, 3, 5, 8, requires_grad=True)
    assert_kernels_match_torch(lambda: compute(x), [x], precision)


def test_real_model_dispatches_to_cpu_kernels():
    """Dispatch depends on PyTorch's call signatures, so a new release could bypass it silently."""
    network = create_network(EffPCNetConfig(pretrained=False), 2, 32, CPU, seed=0)
    convolutions = [module for module in network.modules() if isinstance(module, torch.nn.Conv2d)]
    operations = {}

    def record_operation(module, inputs, output):
        operations[module] = output.grad_fn.name()

    pooling = network.body.global_pool.pool
    for module in (*convolutions, pooling):
        module.register_forward_hook(record_operation)
    with autocast(CPU, "bf16"), use_cpu_kernels(CPU):
        network(torch.zeros(2, 32, 32, 3, dtype=torch.uint8))

    depthwise = [conv for conv in convolutions if conv.groups > 1 and conv.dilation == (1, 1)]
    pointwise = [conv for conv in convolutions if conv.groups == 1 and conv.kernel_size == (1, 1)]
    assert {operations[conv] for conv in depthwise} == {"_DepthwiseBackward"}
    assert {operations[conv] for conv in pointwise} == {"PermuteBackward0"}
    assert operations[pooling] == "DivBackward0"
