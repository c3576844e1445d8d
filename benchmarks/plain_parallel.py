"""Tensor, sequence, context and pipeline parallelism for a Llama on two ranks, written by hand in plain torch."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface


def summed(values):
    total = values.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class SumForward(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return summed(values)

    @staticmethod
    def backward(context, gradient):
        return gradient


class SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.view_as(values)

    @staticmethod
    def backward(context, gradient):
        return summed(gradient)


def own_places(length):
    return torch.arange(length).chunk(dist.get_world_size())[dist.get_rank()]


def own_part(values, dim):
    return values.index_select(dim, own_places(values.shape[dim]))


def placed(part, dim, length):
    """This rank's part where it belongs in the whole, with zeros for the others'."""
    shape = list(part.shape)
    shape[dim] = length
    return part.new_zeros(shape).index_copy(dim, own_places(length), part)


def split_vocabulary(head, sums_input_gradient):
    def forward(hidden):
        if sums_input_gradient:
            hidden = SumBackward.apply(hidden)
        logits = functional.linear(hidden, own_part(SumBackward.apply(head.weight), 0))
        return SumForward.apply(placed(logits, 2, head.out_features))

    head.forward = forward


def split_norms(model):
    """Each rank normalises its own tokens. Returns the weights whose gradients are then partial sums."""
    norms = [module for name, module in model.named_modules() if name.endswith("layernorm")]
    for norm in norms:

        def forward(hidden, normalise=norm.forward):
            part = normalise(own_part(SumBackward.apply(hidden), 1))
            return SumForward.apply(placed(part, 1, hidden.shape[1]))

        norm.forward = forward
    return [norm.weight for norm in norms]


def split_context(model):
    """The model then takes its own tokens, and `real`, which says of all the tokens which are not padding."""

    def attention(module, query, key, value, mask, real, **_):
        length = real.shape[1]
        key, value = (SumBackward.apply(SumForward.apply(placed(own, 2, length))) for own in (key, value))
        allowed = (own_places(length)[:, None] >= torch.arange(length)) & real[:, None, None]
        output = functional.scaled_dot_product_attention(query, key, value, allowed, enable_gqa=True)
        return output.transpose(1, 2), None

    AttentionInterface.register("context_parallel", attention)
    model.config._attn_implementation = "context_parallel"


class _Elsewhere(nn.Module):
    """In the place of another stage's module."""

    def forward(self, hidden, *args, **kwargs):
        return hidden


def keep_stage(model):
    """The first stage's `logits` are then its hidden states. Each stage has a copy of the tied weight."""
    layers = model.model.layers
    for index in set(range(len(layers))) - set(own_places(len(layers)).tolist()):
        layers[index] = _Elsewhere()
    if dist.get_rank() == 0:
        model.model.norm, model.lm_head = _Elsewhere(), _Elsewhere()
    else:
        model.model.embed_tokens = _Elsewhere()
