"""`fsdp2` and `hsdp`: torch's fully_shard on each block, then on the rest."""

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from gradsnap.run.context import Context, accepts_meta
from gradsnap.tasks.structure import find_blocks


@accepts_meta
def fsdp2(model: nn.Module, context: Context, replicate: bool = False) -> nn.Module:
    """With `replicate`, context ranks are replicas too, and nothing is sharded."""
    hybrid = context.sizes["dp_replicate"] > 1 or "hsdp" in context.axes
    axes = ("dp", "unit") if replicate else ("dp_replicate", "fsdp") if hybrid else ("fsdp",)
    policy = MixedPrecisionPolicy()
    if context.precision.mixed:
        policy = MixedPrecisionPolicy(param_dtype=context.compute_dtype, reduce_dtype=torch.float32)
        context.needs.autocast = False
    for module in (*find_blocks(model)[1], model):
        if any(True for _ in module.parameters()):
            fully_shard(module, mesh=context.mesh(*axes), mp_policy=policy)
    return model
