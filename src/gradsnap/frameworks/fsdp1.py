"""FullyShardedDataParallel, which joins each unit's parameters into a flat one and gives each rank a range."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.adapter import FlatRange, Framework, Held, Place, Storage


class _RangeStorage(Storage):
    """`parameter` is what the optimizer holds: the original with `use_orig_params`, and else the flat one."""

    def __init__(self, flat: Any, index: int) -> None:
        super().__init__(flat._fqns[index], flat if flat._params is None else flat._params[index])
        info = flat._shard_param_infos[index]
        first = info.offset_in_shard or 0
        self._flat, self._shape = flat, tuple(flat._shapes[index])
        self._start, self._range = (
            info.intra_param_start_idx or 0,
            slice(first, first + (info.numel_in_shard or 0)),
        )

    def shape(self) -> tuple[int, ...]:
        return self._shape

    def weight(self) -> Held:
        # From the first forward pass on, the flat parameter may be gathered, or in another dtype.
        return self.locate(getattr(self._flat, "_local_shard", self._flat).detach()[self._range])

    def gradient_tensor(self) -> Tensor | None:
        if self._flat.grad is not None and self._flat.grad.shape != self._flat._sharded_size:
            raise CouldNotRun(
                "FSDP has not reduced the gradients, since the last backward pass ran under no_sync(). "
                "Run the last micro-batch outside it."
            )
        if (gradient := self.parameter.grad) is None:
            return None
        return gradient[self._range] if self.parameter is self._flat else gradient

    def locate(self, tensor: Tensor) -> Held:
        return FlatRange(tensor.detach().view(-1), self._start, self._shape)


def is_flattened(parameter: Tensor) -> bool:
    return parameter.ndim == 1 and getattr(parameter, "_fsdp_flattened", False)


def _handle(module: Any) -> Any:
    return module._handle if isinstance(module, FullyShardedDataParallel) else None


def _merged(model: nn.Module) -> Iterator[tuple[list[Place], Storage]]:
    for handle in filter(None, map(_handle, model.modules())):
        flat, ties = handle.flat_param, dict[Place, list[Place]]()
        for tie in flat._shared_param_infos:
            ties.setdefault((tie.prim_module, tie.prim_param_name), []).append((tie.module, tie.param_name))
        for index, info in enumerate(flat._param_infos):
            place = (info.module, info.param_name)
            yield [place, *ties.get(place, [])], _RangeStorage(flat, index)


def _unreadable(parameter: Any) -> str | None:
    if getattr(parameter, "_is_flat_param", False):
        return "FSDP1 has flattened it. Give the outermost FullyShardedDataParallel, not the module inside."
    return None


def _unreadable_model(model: nn.Module) -> str | None:
    for handle in filter(None, map(_handle, model.modules())):
        if handle._training_state.name == "SUMMON_FULL_PARAMS":
            return "FSDP1 has gathered it. Call gradsnap outside summon_full_params: it reads the shards."
        if any(extension is not None for extension in handle.flat_param._param_extensions):
            return "FSDP1 has flattened tensor-parallel shards. Use fully_shard with tensor parallelism."
        if not all(handle.flat_param._contiguities):
            return (
                "FSDP1 has flattened weights that are not contiguous. Drop channels_last, or use fully_shard."
            )
    return None


def _free_gathered(module: nn.Module) -> None:
    """After a forward pass alone, the next would use the gathered weights in place of new ones."""
    handle = _handle(module)
    ran = handle and handle.uses_sharded_strategy and hasattr(handle.flat_param, "_full_param_padded")
    if ran and handle._training_state.name == "IDLE" and not handle.needs_unshard():
        handle.reshard(True)


FRAMEWORK = Framework(
    wrappers={"FullyShardedDataParallel": "_fsdp_wrapped_module"},
    keeps_layout=lambda module: isinstance(module, FullyShardedDataParallel),
    merged=_merged,
    unreadable_model=_unreadable_model,
    unreadable=_unreadable,
    before_loading=_free_gathered,
)
