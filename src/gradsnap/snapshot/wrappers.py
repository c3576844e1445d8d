"""See through DDP, FSDP, compile and checkpoint wrappers, at any depth."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from gradsnap.errors import InputError

# By class name, so that no optional package is imported.
_WRAPPED_CHILD = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "MegatronFSDP": "module",
    "Float16Module": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_forward_module",
    "PipelinePart": "module",
}
_UNREADABLE = {
    "FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel) flattens its parameters",
    "DeepSpeedEngine": "DeepSpeedEngine keeps its gradients in flat partitions",
}


def _inner(module: nn.Module) -> nn.Module | None:
    for kind in type(module).__mro__:
        if kind.__name__ in _UNREADABLE:
            raise InputError(
                f"{_UNREADABLE[kind.__name__]}, which gradsnap cannot read. Use FSDP2 (fully_shard), "
                "or save the full gradients to a safetensors file and run `snap diff`."
            )
        if kind.__name__ in _WRAPPED_CHILD:
            return module._modules.get(_WRAPPED_CHILD[kind.__name__])
    return None


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := _inner(module)) is not None:
        module = inner
    return module


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module under its name in the plain model. A wrapper comes before what it wraps."""
    yield prefix, module
    if (inner := _inner(module)) is not None:
        yield from named_modules(inner, prefix)
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, join(prefix, name))


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def named_parameters(model: nn.Module) -> list[tuple[list[str], nn.Parameter]]:
    """Each parameter once, with all the names that it is tied under."""
    found: dict[int, tuple[list[str], nn.Parameter]] = {}
    shards = _fsdp_shards(model)
    for prefix, module in named_modules(model):
        for name, parameter in module._parameters.items():
            # Transformer Engine keeps empty placeholders where there is no bias.
            if parameter is not None and parameter.numel():
                parameter = shards.get(id(parameter), parameter)
                found.setdefault(id(parameter), ([], parameter))[0].append(join(prefix, name))
    return list(found.values())


def _fsdp_shards(model: nn.Module) -> dict[int, nn.Parameter]:
    """While an FSDP2 module is gathered it shows copies, and the gradients are on the shards behind them."""
    shards = {}
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for held in (held for group in groups if group for held in group.fsdp_params):
                info = held._module_info
                shards[id(getattr(info.module, info.param_name))] = held.sharded_param
    return shards


def reshard(model: nn.Module) -> None:
    """Drop FSDP2's gathered copies, which the next forward pass would use in place of new weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def megatron_fsdp_wrappers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ == "MegatronFSDP"]
