"""The rows that a script gives its model: noted to explain a failure, and replaced under `--feed`."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradsnap.diagnosis.samples import Fingerprint
from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import parse_key
from gradsnap.golden.reader import Reader
from gradsnap.observe.instruments.activations import project
from gradsnap.sources.builtin.tasks.layouts import IGNORE

Call = dict[str, Tensor]  # the arguments of one forward pass that have a row for each sample, by their paths
_FINGERPRINT_WIDTH = 8


def map_tensors(value: Any, change: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    """Containers in which nothing changes are returned as they are."""
    if isinstance(value, Tensor):
        return change(path, value)
    if not isinstance(value, Mapping | list | tuple):
        return value
    old = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    new = {key: map_tensors(item, change, f"{path}.{key}".lstrip(".")) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return value
    kind: Any = type(value)
    return kind(new) if isinstance(value, Mapping) else getattr(kind, "_make", kind)(new.values())


def call_of(arguments: dict[Any, Any]) -> Call:
    """Empty if the module was given another's output, as a later pipeline stage is."""
    found: Call = {}
    map_tensors(arguments, found.setdefault)
    found = {path: values for path, values in found.items() if values.ndim and type(values) is Tensor}
    if not found or any(values.requires_grad for values in found.values()):
        return {}
    first = next((path for path in found if path.endswith("input_ids")), next(iter(found)))
    return {path: found[path] for path in (first, *found) if len(found[path]) == len(found[first])}


def stored_calls(reader: Reader, step: int) -> list[Call]:
    calls: dict[int, dict[int, tuple[str, Tensor]]] = {}
    for key in reader.manifest.keys("batch", step=step):
        number, order, path = parse_key(key).name.split("/", 2)
        calls.setdefault(int(number), {})[int(order)] = (path, reader.tensor(key))
    return [dict(call[order] for order in sorted(call)) for _, call in sorted(calls.items())]


def rows_of(reader: Reader, step: int) -> list[Fingerprint]:
    return [row for call in stored_calls(reader, step) for row in fingerprints(call)]


def fingerprints(call: Call) -> list[Fingerprint]:
    """One for each sample, whatever the padding and packing."""
    if not call:
        return []
    values = next(iter(call.values())).detach()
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


class Feeder:
    """Deals one step's golden rows to ranks and micro-batches, in the reference's order or backwards."""

    def __init__(self, calls: list[Call], rank: int, world: int, backwards: bool) -> None:
        self._rows = [
            {path: v[row] for path, v in call.items()} for call in calls for row in range(_count(call))
        ]
        self._rows = self._rows[::-1] if backwards else self._rows
        self._rank, self._world, self._dealt = rank, world, 0

    def feed(self, arguments: dict[Any, Any], call: Call) -> dict[Any, Any]:
        count = _count(call)
        start, self._dealt = self._dealt + self._rank * count, self._dealt + self._world * count
        if self._dealt > len(self._rows):
            raise self._other_size(f"at least {self._dealt}")
        rows = self._rows[start : start + count]
        if rows[0].keys() != call.keys():
            raise CouldNotRun(
                f"--feed has rows for the model's arguments {sorted(rows[0])}, and this command passes "
                f"{sorted(call)}. Drop it, and give both commands the same rows."
            )
        return map_tensors(
            arguments,
            lambda path, own: _stack([row[path] for row in rows], path).to(own) if path in call else own,
        )

    def finish(self) -> None:
        if self._dealt != len(self._rows):
            raise self._other_size(str(self._dealt))

    def _other_size(self, taken: str) -> CouldNotRun:
        return CouldNotRun(
            f"--feed has {len(self._rows)} rows for a step, and this command's {self._world} ranks take {taken}. Give "
            "it the reference's global batch size. Ranks that share rows, as in tensor parallelism, cannot be fed."
        )


def _count(call: Call) -> int:
    return len(next(iter(call.values())))


def _stack(rows: list[Tensor], path: str) -> Tensor:
    """Rows from different calls of the reference may have been padded to different widths."""
    if len({row.shape for row in rows}) == 1:
        return torch.stack(rows)
    return torch.nn.utils.rnn.pad_sequence(
        rows, batch_first=True, padding_value=IGNORE if "label" in path else 0
    )
