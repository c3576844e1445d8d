"""`fsdp2` and `hsdp`: torch's fully_shard on each block, then on the rest."""

import re

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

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
    for module in (*separable_blocks(model), model):
        if any(True for _ in module.parameters()):
            fully_shard(module, mesh=context.mesh(*axes), mp_policy=policy)
    # An expert that is a module of its own may get no token on some rank, and the ranks would then not agree.
    apart = any(re.search(r"experts\.(expert_)?\d", name) for name in context.reader.manifest.parameters)
    if apart and hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
    return model
