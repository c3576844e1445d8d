"""`ep`: each rank has its own rows and its own experts, and tokens travel to their experts and back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import named_parameters
from gradsnap.run.context import Context, accepts_meta
from gradsnap.run.mesh import require_split
from gradsnap.strategies.gradients import sum_gradients


@accepts_meta
def ep(model: nn.Module, context: Context) -> nn.Module:
    group, rank, size = context.mesh("ep").get_group(), context.coordinate("ep"), context.sizes["ep"]
    split: set[str] = set()
    for prefix, module in model.named_modules():
        stacks = dict(module.named_parameters(recurse=False))
        if hasattr(module, "num_experts") and any(parameter.ndim == 3 for parameter in stacks.values()):
            require_split(size, {"experts": module.num_experts})
            for name, parameter in stacks.items():
                own = parameter.detach().chunk(size)[rank].clone()
                setattr(module, name, nn.Parameter(own, parameter.requires_grad))
                context.mapping.shard(f"{prefix}.{name}", dim=0, rank=rank, size=size)
                split.add(f"{prefix}.{name}")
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


def _dispatch_tokens(experts: Any, group: dist.ProcessGroup) -> None:
    size, compute = group.size(), experts.forward
    experts.num_experts //= size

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
