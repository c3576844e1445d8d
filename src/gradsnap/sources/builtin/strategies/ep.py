"""`ep`: each rank has its own rows and its own experts, and tokens travel to their experts and back."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import named_parameters
from gradsnap.sources.builtin.context import Context, accepts_meta
from gradsnap.sources.builtin.mesh import require_split
from gradsnap.sources.builtin.strategies.gradients import sum_gradients
from gradsnap.sources.builtin.strategies.tp_plan import library_style, planned_styles

_DISPATCH = "ep_dispatch_experts"


@accepts_meta
def ep(model: Any, context: Context) -> nn.Module:
    group, rank, size = context.mesh("ep").get_group(), context.coordinate("ep"), context.sizes["ep"]
    split: set[str] = set()
    planned = planned_styles(model, getattr(model, "ep_plan", None) or {})
    for prefix, module in model.named_modules():
        stacks = [name for name, _ in module.named_parameters(prefix, recurse=False)]
        if not hasattr(module, "num_experts") or all(model.get_parameter(name).ndim != 3 for name in stacks):
            continue
        _require_routed_call(module, model.get_parameter(stacks[0]))
        require_split(size, {"experts": module.num_experts})
        deeper = [name for name, _ in module.named_parameters(prefix) if planned.get(name) == "grouped_gemm"]
        for name in {*stacks, *deeper}:
            parameter, (owner, _, attribute) = model.get_parameter(name), name.rpartition(".")
            own = parameter.detach().chunk(size)[rank].clone()
            setattr(model.get_submodule(owner), attribute, nn.Parameter(own, parameter.requires_grad))
            context.mapping.shard(name, dim=0, rank=rank, size=size)
            split.add(name)
        module.num_experts //= size
        if planned.get(prefix) == _DISPATCH:
            # Tensor-parallel ranks each dispatch all their tokens, so to transformers there is one of them.
            alone = context.mesh("dp", "unit")["unit"]
            library_style(_DISPATCH).install_forward(module, context.mesh("ep"), tp_mesh=alone)
        else:
            _dispatch_tokens(module, group)
    if not split:
        raise CouldNotRun(
            f"{type(model).__name__} has no stacked experts for ep to split. Use another strategy."
        )

    def average_gradients() -> None:
        parameters = named_parameters(model)
        sum_gradients([parameter for names, parameter in parameters if names[0] not in split], group, size)
        for names, parameter in parameters:
            # An expert has already seen every rank's tokens.
            if names[0] in split and parameter.grad is not None:
                to_local(parameter.grad).div_(size)

    context.hooks.after_backward.append(average_gradients)
    return model


def _require_routed_call(experts: Any, stack: Tensor) -> None:
    routed = len(inspect.signature(experts.forward).parameters) >= 3
    if not routed or len(stack) != experts.num_experts or getattr(experts, "zero_expert_num", 0):
        raise CouldNotRun(
            "ep needs experts that all have weights, and are called with tokens, their chosen experts and the "
            f"weights of those. {type(experts).__name__} is not. Plug in your own with --strategy FILE.py:NAME."
        )


def _dispatch_tokens(experts: Any, group: dist.ProcessGroup) -> None:
    """Where transformers has no dispatch for the model. In 5.17 its ranks must all hold the same rows."""
    size, compute = group.size(), experts.forward

    def forward(hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        order = chosen.flatten().argsort(stable=True)
        tokens = order // chosen.shape[1]
        sent = chosen.flatten().bincount(minlength=size * experts.num_experts)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        outgoing, incoming = (counts.view(size, -1).sum(1).tolist() for counts in (sent, received))
        inputs = wait_tensor(all_to_all_single_autograd(hidden[tokens], incoming, outgoing, group))
        local_expert = (
            torch.arange(experts.num_experts, device=sent.device).repeat(size).repeat_interleave(received)
        )
        if len(inputs):
            outputs = compute(inputs, local_expert[:, None], weights.new_ones(len(inputs), 1))
        else:  # this rank must still join the backward exchange, and give its experts a zero gradient
            outputs = inputs + sum(parameter.sum().to(inputs.dtype) for parameter in experts.parameters())
        returned = wait_tensor(all_to_all_single_autograd(outputs, outgoing, incoming, group))
        weighted = (returned * weights.flatten()[order, None]).to(hidden.dtype)
        return torch.zeros_like(hidden).index_add(0, tokens, weighted)

    experts.forward = forward
