"""Backends with one bug each, which running block by block must catch or refuse, and never pass."""

import torch


def _mlp(model):
    return model.model.layers[1].mlp


def gradient_scaled(model, context):
    _mlp(model).up_proj.weight.register_hook(lambda gradient: gradient * 1.01)
    return model


def rows_swapped(model, context):
    order = torch.tensor([1, 0, *range(2, len(_mlp(model).up_proj.weight))])
    _mlp(model).up_proj.weight.register_hook(lambda gradient: gradient[order])
    return model


def gradient_lost(model, context):
    _mlp(model).up_proj.weight.requires_grad_(False)
    return model


def other_activation(model, context):
    _mlp(model).act_fn = torch.nn.GELU()
    return model


def weight_edited(model, context):
    _mlp(model).up_proj.weight.data[0] *= 2
    return model


def weight_replaced(model, context):
    _mlp(model).up_proj.weight.data = torch.zeros_like(_mlp(model).up_proj.weight)
    return model


def edited_after_the_step(model, context):
    context.hooks.after_backward.append(lambda: [p.grad.mul_(2) for p in _mlp(model).parameters() if p.grad])
    return model


def zeroed_before_the_forward_pass(model, context):
    def zero(module, args):
        _mlp(model).up_proj.weight.data.zero_()

    model.register_forward_pre_hook(zero)
    return model


def reference_kept(model, context):
    weight = _mlp(model).up_proj.weight
    _mlp(model).up_proj.forward = lambda hidden: hidden @ weight.T
    return model
