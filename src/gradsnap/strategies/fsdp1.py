"""`fsdp1`: FullyShardedDataParallel around each block, then around the rest."""

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import CustomPolicy

from gradsnap.errors import CouldNotRun
from gradsnap.replay.optimizer import make_optimizer
from gradsnap.replay.step import Loop
from gradsnap.run.context import Context
from gradsnap.tasks.structure import find_blocks


def features(device: str) -> dict[str, str | None]:
    return {"fsdp1": None}


def fsdp1(model: nn.Module, context: Context) -> nn.Module:
    """Takes a model with its weights, so that comparing them afterwards proves where each shard lies."""
    if context.precision.name == "fp8":
        raise CouldNotRun("fsdp1 does not run in fp8 here. Use fsdp2.")
    if settings := context.reader.manifest.optimizer:
        # Now, while matrices can still be told from vectors.
        context.shared(Loop).optimizer = make_optimizer(model.parameters(), settings)
    policy, blocks = None, set(find_blocks(model)[1])
    if context.precision.mixed:
        policy = MixedPrecision(param_dtype=context.compute_dtype, reduce_dtype=torch.float32)
        context.needs.autocast = False
    return FullyShardedDataParallel(
        model,
        process_group=context.mesh("dp").get_group(),
        auto_wrap_policy=CustomPolicy(lambda module: module in blocks),
        mixed_precision=policy,
        device_id=context.device,
        use_orig_params=True,
    )
