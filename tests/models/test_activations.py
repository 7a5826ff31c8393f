"""The CPU implementation of ELU."""

import pytest
import torch
from torch.nn import functional as F

from automed.models.activations import ELU


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_vectorized_elu_matches_pytorch(dtype):
    x = torch.linspace(-9, 9, 999).to(dtype).requires_grad_()
    actual, expected = ([y, *torch.autograd.grad(y.sum(), x)] for y in (ELU()(x), F.elu(x)))
    torch.testing.assert_close(actual, expected, atol=torch.finfo(dtype).eps, rtol=0)
