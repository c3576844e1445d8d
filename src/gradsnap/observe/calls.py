"""The samples that a script passes to its model, and those that a golden has stored of its reference."""

import copy
import dataclasses
import itertools
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from gradsnap.golden.keys import parse_key
from gradsnap.golden.reader import Reader
from gradsnap.observe.instruments.projection import project
from gradsnap.observe.records import Fingerprint
from gradsnap.observe.snapshot.buffers import as_real

Call = dict[str, Tensor]  # the arguments of one forward pass that have a row for each sample, by their paths
IGNORE = -100  # the label of a token that has no target
_FINGERPRINT_WIDTH = 8


def map_leaves(value: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    """Leaves are tensors, numeric arrays, and numbers that have a name. A container with no change is not copied."""
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return change(path, value)
    is_record = dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type)
    if isinstance(value, Mapping):
        old = dict(value.items())
    elif isinstance(value, list | tuple) or is_record:
        old = dict(vars(value) if is_record else enumerate(value))
    else:
        return value
    new = {}
    for key, item in old.items():
        inner, is_number = f"{path}.{key}".lstrip("."), isinstance(key, str) and type(item) in (int, float)
        new[key] = change(inner, item) if is_number else map_leaves(item, change, inner)
    if all(new[key] is item for key, item in old.items()):
        return value
    return _with_items(value, new)


def _with_items(container: Any, items: dict[Any, Any]) -> Any:
    """A copy where that is possible, since a subclass's constructor may take anything."""
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(items.values())
    if isinstance(container, Mapping) and not isinstance(container, dict | UserDict):
        return type(container)(items)  # type: ignore[call-arg]
    changed = copy.copy(container)
    if isinstance(changed, list | dict | UserDict):
        for key, item in items.items():
            changed[key] = item
    if not isinstance(changed, UserDict):
        # A record's fields, or a dict's items where they are attributes too.
        attributes = getattr(changed, "__dict__", {})
        attributes.update({key: item for key, item in items.items() if key in attributes})
    return changed


def map_tensors(value: Any, change: Callable[[str, Tensor], Tensor]) -> Any:
    return map_leaves(value, lambda path, leaf: change(path, leaf) if isinstance(leaf, Tensor) else leaf)


def detached(value: Any) -> Any:
    """In new containers, since a model may add its outputs to those that it is given."""
    return map_tensors(value, lambda path, values: values.detach())


def call_of(arguments: dict[Any, Any]) -> Call:
    """Empty if the module was given another's output, as a later pipeline stage is."""
    found: Call = {}
    map_tensors(arguments, found.setdefault)
    if not found:  # the batch may be an object of the script's own, which can be read though not fed
        objects = {
            key: getattr(value, "__dict__", None) for key, value in arguments.items() if _is_a_batch(value)
        }
        map_tensors(objects, found.setdefault)
    if not found:
        return _digests_of_texts(arguments)
    found = {
        path: values for path, values in found.items() if is_dense(values) and values.ndim and values.numel()
    }
    if not found or any(values.requires_grad for values in found.values()):
        return {}
    first = main_input(found)
    return {path: found[path] for path in (first, *found) if len(found[path]) == len(found[first])}


def _digests_of_texts(arguments: dict[Any, Any]) -> Call:
    """For a model that reads text itself. They tell its samples apart, though they cannot be fed."""
    for key, value in arguments.items():
        if isinstance(value, list | tuple) and value and all(isinstance(text, str) for text in value):
            digests = [list(xxhash.xxh3_128_digest(ascii(text).encode())) for text in value]
            return {str(key): torch.tensor(digests, dtype=torch.float32, device="cpu") - 128}
        if isinstance(value, Mapping) and (inner := _digests_of_texts(dict(value))):
            return {f"{key}.{path}": values for path, values in inner.items()}
    return {}


def is_dense(values: Tensor) -> bool:
    """A plain tensor, whose rows can be read and cut."""
    return type(values) is Tensor and values.layout == torch.strided and not values.is_nested


def _is_a_batch(value: object) -> bool:
    return hasattr(value, "to") and not isinstance(value, nn.Module)


def main_input(tensors: dict[str, Tensor]) -> str:
    """The path of the one whose rows are the samples: token ids, images that follow their labels, or the first."""
    for path in tensors:
        if path.endswith("input_ids"):
            return path
    first = next(iter(tensors.values()))
    if first.ndim == 1 or (first.ndim == 2 and first.is_floating_point()):
        for path, values in tensors.items():
            if values.ndim >= 4 and "mask" not in path:
                return path
    return next(iter(tensors))


def stored_calls(reader: Reader, step: int) -> list[Call]:
    calls: dict[int, dict[int, tuple[str, Tensor]]] = {}
    for key in reader.manifest.keys("batch", step=step):
        number, order, path = parse_key(key).name.split("/", 2)
        calls.setdefault(int(number), {})[int(order)] = (path, reader.tensor(key))
    return [dict(call[order] for order in sorted(call)) for _, call in sorted(calls.items())]


def stored_fingerprints(reader: Reader, step: int) -> list[Fingerprint]:
    return [row for call in stored_calls(reader, step) for row in fingerprints(call)]


def fingerprints(call: Call) -> list[Fingerprint]:
    """One for each sample, whatever the padding and packing."""
    if not call:
        return []
    values = as_real(next(iter(call.values())).detach())
    if values.is_floating_point() or values.ndim != 2:
        return list(map(tuple, project(values.reshape(len(values), -1).float(), _FINGERPRINT_WIDTH).tolist()))
    beside = {path.rpartition(".")[2]: v.cpu() for path, v in call.items() if v.shape == values.shape}
    values, rows = values.cpu(), []
    for index, row in enumerate(values):
        if "attention_mask" in beside:
            rows.append(row[beside["attention_mask"][index] != 0])
        elif "position_ids" in beside:
            rows += row.tensor_split((beside["position_ids"][index] == 0).nonzero().flatten())
        else:
            rows.append(row)
    return [_without_padding(row.tolist()) for row in rows if len(row)]


def _without_padding(tokens: list[int]) -> Fingerprint:
    """A run of one token at the end counts once."""
    return (*reversed([*itertools.dropwhile(tokens[-1].__eq__, reversed(tokens))]), tokens[-1])


def split_arguments(arguments: dict[Any, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Those with a number for a key, and those with a name."""
    args = tuple(value for key, value in arguments.items() if isinstance(key, int))
    return args, {key: value for key, value in arguments.items() if isinstance(key, str)}
