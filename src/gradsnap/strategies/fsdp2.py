"""`fsdp2` and `hsdp`: torch's fully_shard on each block, then on the rest."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.walking import named_modules
from gradsnap.run.context import Context, accepts_meta
from gradsnap.tasks.structure import cast_running_statistics, separable_blocks


@accepts_meta
def fsdp2(model: nn.Module, context: Context, replicate: bool = False) -> nn.Module:
    """With `replicate`, context ranks are replicas too, and nothing is sharded."""
    hybrid = context.sizes["dp_replicate"] > 1 or "hsdp" in context.axes
    axes = ("dp", "unit") if replicate else ("dp_replicate", "fsdp") if hybrid else ("fsdp",)
    policy = MixedPrecisionPolicy()
    if context.precision.mixed:
        policy = MixedPrecisionPolicy(param_dtype=context.compute_dtype, reduce_dtype=torch.float32)
        context.needs.autocast = False
        cast_running_statistics(model, context.compute_dtype)
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise CouldNotRun(f"fully_shard takes no scalar parameter, and {name} is one. Use ddp.")
    if context.dp_size > 1 and context.sizes["tp"] == 1:
        _keep_experts_in_step(model, context)
    empty = {weight for weight in model.parameters() if not weight.numel()}  # FSDP2 cannot reduce one
    for module in (*separable_blocks(model), model):
        if any(True for _ in module.parameters()):
            fully_shard(module, mesh=context.mesh(*axes), mp_policy=policy, ignored_params=empty or None)
    return model


def _keep_experts_in_step(model: nn.Module, context: Context) -> None:
    """An expert that is a module of its own may get no token on one rank, which would then reduce less."""
    trained = [
        name for name, entry in context.reader.manifest.parameters.items() if entry.gradient == "recorded"
    ]

    def reach(names: list[str], module: nn.Module, args: Any, output: Any) -> Any:
        first = output[0] if isinstance(output, tuple) else output
        if not isinstance(first, torch.Tensor):
            return output
        # An empty slice adds exactly nothing, whatever the weights hold.
        weights = (weight for name, weight in module.named_parameters() if name in names)
        first = first + sum(weight.flatten()[:0].sum().to(first.dtype) for weight in weights)
        return (first, *output[1:]) if isinstance(output, tuple) else first

    for path, module in named_modules(model):
        if isinstance(module._modules.get("experts"), nn.ModuleList | nn.ModuleDict) and path:
            names = [name.removeprefix(f"{path}.") for name in trained if name.startswith(f"{path}.experts.")]
            module.register_forward_hook(functools.partial(reach, names))
