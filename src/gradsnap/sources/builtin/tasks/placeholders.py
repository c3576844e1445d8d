"""Weights that take no memory until they are needed. One has its shape, dtype and device, and is NaN throughout."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradsnap.observe.structure import find_blocks

aten = torch.ops.aten
# The mean and deviation that each leaves, from its arguments.
_DRAWS: dict[Any, Callable[..., tuple[float, float]]] = {
    aten.normal_.default: lambda mean=0.0, std=1.0: (mean, std),
    aten.uniform_.default: lambda low=0.0, high=1.0: ((low + high) / 2, (high - low) / math.sqrt(12)),
    aten.fill_.Scalar: lambda value: (value, 0.0),
    aten.zero_.default: lambda: (0.0, 0.0),
}


def placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), math.nan, dtype=dtype, device=device).expand(shape)


def are_unchanged(placeholders: list[nn.Parameter]) -> bool:
    firsts = [tensor.detach().as_strided((), ()) for tensor in placeholders]
    return bool(torch.stack(firsts).isnan().all())


def owned_by_blocks(model: nn.Module) -> set[int]:
    """The ids of the parameters that only blocks hold, and not, say, the head too."""
    prefix, blocks = find_blocks(model)
    names = model.named_parameters(remove_duplicate=False)
    outside = {id(parameter) for name, parameter in names if not name.startswith(f"{prefix}.")}
    return {id(parameter) for parameter in blocks.parameters()} - outside


@contextlib.contextmanager
def swapped(root: nn.Module, others: dict[int, Any]) -> Iterator[None]:
    """With other tensors, or None, in the place of the parameters and buffers that have these ids."""
    tables: list[Any] = [table for m in root.modules() for table in (m._parameters, m._buffers)]
    places = [(table, name, held) for table in tables for name, held in table.items() if id(held) in others]
    try:
        for table, name, held in places:
            table[name] = others[id(held)]
        yield
    finally:
        for table, name, held in places:
            table[name] = held


class PlaceholderWatch(TorchDispatchMode):
    """Notes what code does to placeholders and their views. What it would write to them is dropped."""

    def __init__(self, watched: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self._watched = {_address(tensor): tensor.detach() for tensor in watched}
        self._draws: dict[int | None, tuple[float, float] | None] = {}
        self._read: set[int | None] = set()

    def watch(self, tensor: Tensor) -> None:
        self._watched[_address(tensor)] = tensor.detach()

    def watches(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._watched

    @property
    def saw_a_read(self) -> bool:
        return bool(self._read)

    def touched(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._read or _address(tensor) in self._draws

    def draw(self, tensor: Tensor) -> tuple[float, float] | None:
        """Its mean and deviation, if it was never read, and was last filled whole with noise or a constant."""
        return None if _address(tensor) in self._read else self._draws.get(_address(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        met = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and self.watches(t)]
        if not met or func.is_view:
            return func(*args, **kwargs)
        writes = func._schema.is_mutable and bool(args) and met[0] is args[0]
        self._read |= set(map(_address, met[writes:]))
        if not writes:
            return func(*args, **kwargs)
        is_whole = args[0].shape == self._watched[_address(args[0])].shape
        self._draws[_address(args[0])] = _DRAWS[func](*args[1:]) if is_whole and func in _DRAWS else None
        return args[0]


def _address(tensor: Tensor) -> int | None:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if plain else None
