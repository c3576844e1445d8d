"""Find the copies of its weights that a script keeps beside its model.

They are found by their starting values, so they need no name, and need not be in a module.
"""

import contextlib
import gc
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from gradsnap.frameworks.dtensor import to_local
from gradsnap.observe.snapshot.parameters import Bound

_SAMPLED_VALUES = 8
_ROUNDING = 2.0**-21  # of a copy that has been averaged with what it copies


class Copy(NamedTuple):
    of: Bound
    tensor: Tensor  # the script's own


@_disable_current_modes()  # under one, autograd's saved numbers are among the objects, and no operator takes them
def find_copies(every: list[Bound], trained: list[Bound], own: Iterable[Tensor]) -> list[Copy]:
    """Of the `trained` among `every` weight. `own` hold those for the model and its optimizers, and are no copies."""
    objects, taken = gc.get_objects(), set(map(_address, own))
    copies = list(_by_values(objects, trained, taken))
    if copies:
        known = {id(copy.tensor): copy.of for copy in copies}
        copies += _by_order(objects, [every, trained], known)
    wanted = set(map(id, trained))
    found = {_address(copy.tensor): copy for copy in copies if id(copy.of) in wanted}
    return [copy for address, copy in found.items() if address not in taken]


def _by_values(objects: list[Any], trained: list[Bound], taken: set[int | None]) -> Iterator[Copy]:
    """The tensors that equal one weight, and no other."""
    weights: dict[Any, list[Bound]] = {}
    for bound in trained:
        if (signature := _signature(bound.storage.weight().values)) is not None:
            weights.setdefault(signature, []).append(bound)
    shapes = {shape for shape, _ in weights}
    for tensor in objects:
        if (address := _address(tensor)) is None or address in taken or to_local(tensor).shape not in shapes:
            continue
        equal = [bound for bound in weights.get(_signature(to_local(tensor)), []) if _is_copy(tensor, bound)]
        if len(equal) == 1:
            yield Copy(equal[0], tensor)


def _by_order(objects: list[Any], orders: list[list[Bound]], known: dict[int, Bound]) -> Iterator[Copy]:
    """The tensors of each module, list or dict that copies consecutive weights, one of which is `known` by its id.

    Only their places tell apart the copies of weights that start alike, as norms and biases do.
    """
    places = [{id(bound): place for place, bound in enumerate(order)} for order in orders]
    for items in map(_items, objects):
        if len(items) > len(orders[0]) or known.keys().isdisjoint(map(id, items)):
            continue
        at, bound = next((at, known[id(item)]) for at, item in enumerate(items) if id(item) in known)
        for order, place in zip(orders, places, strict=True):
            start = max(0, place[id(bound)] - at)
            weights = order[start : start + len(items)]
            if len(weights) == len(items) and all(map(_is_copy, items, weights)):
                yield from map(Copy, weights, items)
                break


def _items(holder: Any) -> list[Any] | tuple[Any, ...]:
    if type(holder) in (list, tuple):
        return holder
    if issubclass(type(holder), dict):
        return list(dict.values(holder))
    if issubclass(type(holder), nn.Module):
        with contextlib.suppress(Exception):  # any of the script's modules, even one that is half built
            return list(holder.parameters())
    return []


def _is_copy(item: Any, bound: Bound) -> bool:
    weight = bound.storage.weight().values
    if _address(item) is None or _address(weight) is None:
        return False
    values = to_local(item)
    return weight.shape == values.shape and torch.allclose(weight.to(values), values, _ROUNDING, 0)


def _address(item: Any) -> int | None:
    """Where a tensor's values are. None for anything but ordinary floats in memory."""
    if not issubclass(type(item), Tensor) or torch._C._functorch.is_functorch_wrapped_tensor(item):
        return None
    values = to_local(item)
    plain = type(values) in (Tensor, nn.Parameter) and values.layout == torch.strided and not values.is_nested
    if not plain or values.is_meta or not values.is_floating_point() or values.itemsize == 1:
        return None
    # FSDP frees the memory of its gathered weights, and keeps the tensors.
    if not torch._C._has_storage(values) or not values.untyped_storage().nbytes():
        return None
    return values.data_ptr()


def _signature(values: Tensor) -> tuple[torch.Size, tuple[float, ...]] | None:
    """None for values that start all alike, as a bias's do, and so could be any tensor's."""
    if _address(values) is None:
        return None
    flat = values.detach().reshape(-1)
    some = tuple(flat[:: max(1, len(flat) // _SAMPLED_VALUES - 1)][:_SAMPLED_VALUES].bfloat16().tolist())
    return (values.shape, some) if len(set(some)) > 1 else None
