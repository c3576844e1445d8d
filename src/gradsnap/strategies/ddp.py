"""`ddp`: replicated weights, averaged gradients."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradsnap.run.context import Context


def ddp(model: nn.Module, context: Context) -> nn.Module:
    manifest = context.reader.manifest
    idle = any(entry.gradient == "none" for entry in manifest.parameters.values())
    return DistributedDataParallel(
        model,
        process_group=context.mesh("dp").get_group(),
        # A routed expert may get no token on some rank.
        find_unused_parameters=idle or bool(manifest.keys("routing")),
        init_sync=False,  # every rank has loaded the same weights
    )
