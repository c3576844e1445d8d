"""A command's bf16 probe must be as noisy as the real thing, whichever kernels the reference has."""

import contextlib

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradsnap.observe.perturb.rounding import Rounding
from gradsnap.observe.plan import Probe


@pytest.mark.parametrize(("spread", "shared"), [(1, 0), (0.3, 0), (0.1, 1), (0.03, 1), (0.01, 1)])
def test_unfused_attention_gets_a_fused_kernels_noise_where_tokens_are_alike(spread, shared):
    torch.manual_seed(0)
    tokens = torch.randn(128) + spread * torch.randn(4, 256, 128)
    signal = torch.randn(4, 8, 256, 16) + shared * torch.randn(8, 1, 16)
    start = 0.03 * torch.randn(3, 128, 128)

    def queries_gradient(dtype, backend, mode=None):
        weights = [matrix.to(dtype).clone().requires_grad_() for matrix in start]
        with mode or contextlib.nullcontext(), sdpa_kernel(backend):
            heads = ((tokens.to(dtype) @ matrix).view(4, 256, 8, 16).transpose(1, 2) for matrix in weights)
            (functional.scaled_dot_product_attention(*heads, is_causal=True) * signal).sum().backward()
        return weights[0].grad.float()

    exact = queries_gradient(torch.float32, SDPBackend.MATH)
    real = queries_gradient(torch.bfloat16, SDPBackend.FLASH_ATTENTION)
    probed = queries_gradient(
        torch.float32, SDPBackend.MATH, Rounding(Probe("bf16", "bf16-mixed", 1)).in_pass([])
    )
    assert 0.5 < (probed - exact).norm() / (real - exact).norm() < 2
