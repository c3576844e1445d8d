"""`ddp`: replicated weights, averaged gradients."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradsnap.sources.builtin.assembly import load_once
from gradsnap.sources.builtin.context import Context, accepts_meta
from gradsnap.sources.builtin.strategies.fsdp2 import fsdp2


@accepts_meta
def ddp(model: nn.Module, context: Context) -> nn.Module:
    # DistributedDataParallel takes no DTensor, and the other two add reductions that it would repeat.
    if context.axes.keys() & {"tp", "sp", "pp", "ep"}:
        return fsdp2(model, context, replicate=True)
    manifest = context.reader.manifest
    idle = any(entry.gradient == "none" for entry in manifest.parameters.values())
    return DistributedDataParallel(
        load_once(model, context),
        process_group=context.mesh("dp").get_group(),
        # A routed expert may get no token on some rank.
        find_unused_parameters=idle or bool(manifest.keys("routing")),
        init_sync=False,  # every rank has loaded the same weights
    )
