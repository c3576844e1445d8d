"""Copies of the weights that a script keeps beside its model: moving averages, teachers and target networks.

They are found by their starting values, so they need no name, and need not be in a module.
"""

import copy
import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.frameworks.adapter import Held
from gradsnap.frameworks.dtensor import to_local
from gradsnap.observe.snapshot.parameters import Bound, Parameters
from gradsnap.observe.snapshot.pieces import Snapshot

_SAMPLED_VALUES = 8


class Averages:
    def __init__(self, parameters: Parameters, trained: list[Bound], own: Iterable[Tensor]) -> None:
        """`own` are the tensors that hold the `trained` weights for the model and its optimizers."""
        self._parameters = parameters
        self._before: list[tuple[Bound, Held, Tensor]] = []  # with their values after the last update
        self._copies: list[tuple[Bound, Held]] = []
        self._holders: dict[int, weakref.ref[Tensor]] = {}  # the script's own tensors, by their memory
        self._moved: set[int] = set()  # the memory of those that have changed in any step
        taken = {to_local(tensor).data_ptr() for tensor in own if _is_plain(to_local(tensor))}
        weights: dict[Any, list[Bound]] = {}
        for bound in trained:
            if (signature := _signature(bound.storage.weight().values)) is not None:
                weights.setdefault(signature, []).append(bound)
        shapes = {shape for shape, _ in weights}
        for found in gc.get_objects():
            if not issubclass(type(found), Tensor) or not _is_plain(values := to_local(found)):
                continue
            if values.shape in shapes and values.data_ptr() not in taken:
                taken.add(values.data_ptr())
                self._holders[values.data_ptr()] = weakref.ref(found)
                self._match(values.detach(), weights.get(_signature(values), []))

    def _match(self, values: Tensor, alike: list[Bound]) -> None:
        """Where several weights start alike, it cannot be told whose copy this is."""
        equal = [bound for bound in alike if torch.equal(bound.storage.weight().values.to(values), values)]
        if len(equal) == 1:
            self._copies.append((equal[0], equal[0].storage.weight()._replace(values=values)))

    def follow_weights(self) -> None:
        """Once the golden's weights have replaced the model's own."""
        for bound, held in self._copies:
            if not torch.equal(weights := bound.storage.weight().values.to(held.values), held.values):
                held.values.copy_(weights)

    def after_update(self, is_exact: Callable[[Bound], bool]) -> None:
        """Only fp32 copies of weights that are exact count, since any other's movement is mostly rounding."""
        counted = (
            pair for pair in self._copies if pair[1].values.dtype == torch.float32 and is_exact(pair[0])
        )
        self._before = [(bound, held, held.values.to("cpu", copy=True)) for bound, held in counted]

    def changes(self, step: int) -> Snapshot:
        """How each weight's copies have moved since the last update, together."""
        changes: dict[int, tuple[Bound, Held]] = {}
        lost: set[int] = set()
        while self._before:
            bound, held, before = self._before.pop()
            change = before.neg_().add_(held.values.cpu())
            if change.any():
                self._moved.add(held.values.data_ptr())
            elif self._was_replaced(held.values):
                lost.add(id(bound))
            if id(bound) in changes:
                change += changes[id(bound)][1].values
            changes[id(bound)] = bound, held._replace(values=change)
        changes = {key: pair for key, pair in changes.items() if key not in lost}
        some, snapshot = copy.copy(self._parameters), Snapshot()
        some.bound = [bound for bound, _ in changes.values()]
        some.add_held(snapshot, "average", step, [held for _, held in changes.values()], 1.0)
        return snapshot

    def _was_replaced(self, values: Tensor) -> bool:
        """Whether this was an average, which the script now keeps in other memory, as on another device."""
        address = values.data_ptr()
        holder = self._holders[address]()
        return address in self._moved and (holder is None or to_local(holder).data_ptr() != address)


def _is_plain(values: Tensor) -> bool:
    plain = type(values) in (Tensor, nn.Parameter) and values.layout == torch.strided and not values.is_nested
    if not plain or values.is_meta or not values.is_floating_point() or values.itemsize == 1:
        return False
    return _has_memory(values)


def _has_memory(values: Tensor) -> bool:
    """FSDP frees the memory of its gathered weights, and keeps the tensors. Those of `vmap` never had any."""
    return torch._C._has_storage(values) and values.untyped_storage().nbytes() > 0


def _signature(values: Tensor) -> tuple[torch.Size, tuple[float, ...]] | None:
    """None for values that start all alike, as a bias's do, and so could be any tensor's."""
    if not _is_plain(values):
        return None
    flat = values.detach().reshape(-1)
    some = tuple(flat[:: max(1, len(flat) // _SAMPLED_VALUES - 1)][:_SAMPLED_VALUES].bfloat16().tolist())
    return (values.shape, some) if len(set(some)) > 1 else None
