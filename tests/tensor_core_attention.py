"""A backend with the arithmetic of torch's fp32 attention on a GPU, on the CPU.

Each product is three TF32 products, summed eight terms at a time and rounded towards zero.
"""

import torch
from torch.overrides import TorchFunctionMode

_TF32_BITS = -(2**13)


def _towards_zero(wide):
    narrow = wide.float()
    return torch.where(narrow.abs() > wide.abs(), narrow.nextafter(torch.zeros(())), narrow)


def _split(values):
    big = (values.view(torch.int32) & _TF32_BITS).view(torch.float32)
    small = ((values - big).view(torch.int32) + 2**12 & _TF32_BITS).view(torch.float32)
    return big.double(), small.double()


def _product(left, right):
    (left_big, left_small), (right_big, right_small) = _split(left.contiguous()), _split(right.contiguous())
    total = torch.zeros(())
    for start in range(0, left.shape[-1], 8):
        for one, other in ((left_small, right_big), (left_big, right_small), (left_big, right_big)):
            total = _towards_zero(total + one[..., start : start + 8] @ other[..., start : start + 8, :])
    return total


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, visible, scale):
        scores = (_product(query, key.mT) * scale).masked_fill(~visible, -torch.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        output = _product(weights, value) / weights.sum(-1, keepdim=True)
        ctx.save_for_backward(query, key, value, (scores - scores.logsumexp(-1, keepdim=True)).exp(), output)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx, gradient):
        query, key, value, weights, output = ctx.saved_tensors
        scores = (
            weights * (_product(gradient, value.mT) - (gradient * output).sum(-1, keepdim=True)) * ctx.scale
        )
        return _product(scores, key), _product(scores.mT, query), _product(weights.mT, gradient), None, None


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.scaled_dot_product_attention:
            return _Attention.apply(*args, kwargs["attn_mask"], kwargs["scale"])
        return func(*args, **(kwargs or {}))


def backend(model, context):
    context.hooks.around_forward.append(_Mode)
    return model
