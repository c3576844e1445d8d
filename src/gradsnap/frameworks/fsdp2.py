"""`fully_shard`, whose shards are DTensors."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from gradsnap.frameworks.adapter import Framework


def _shards(module: nn.Module) -> Iterator[tuple[Tensor, nn.Parameter]]:
    """While a module is gathered it shows copies, and the gradients are on the shards behind them.

    Otherwise it shows the shards. If a script has replaced those, FSDP learns of that only in the first forward pass.
    """
    if isinstance(module, FSDPModule):
        state: Any = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for held in (held for group in groups if group for held in group.fsdp_params):
            if held.sharded_state.name != "SHARDED":
                yield getattr(held._module_info.module, held._module_info.param_name), held.sharded_param


def _reshard(module: nn.Module) -> None:
    """The next forward pass would use the gathered copies in place of new weights."""
    if isinstance(module, FSDPModule):
        module.reshard()


FRAMEWORK = Framework(shown_and_trained=_shards, before_loading=_reshard)
