"""`fsdp2` and `hsdp`: torch's fully_shard on each block, then on the rest."""

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from gradsnap.errors import CouldNotRun
from gradsnap.observe.structure import cast_running_statistics, separable_blocks
from gradsnap.sources.builtin.context import Context, accepts_meta
from gradsnap.sources.builtin.strategies.unused_experts import keep_experts_in_step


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
        keep_experts_in_step(model, context)
    empty = {weight for weight in model.parameters() if not weight.numel()}  # FSDP2 cannot reduce one
    for module in (*separable_blocks(model), model):
        if any(True for _ in module.parameters()):
            fully_shard(module, mesh=context.mesh(*axes), mp_policy=policy, ignored_params=empty or None)
    return model
