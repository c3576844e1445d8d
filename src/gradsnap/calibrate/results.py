"""Write a reference's results into its golden, with what the checks need to know of each."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.golden.keys import DIAGNOSTIC_KINDS, key_of, parse_key
from gradsnap.golden.manifest import TensorEntry
from gradsnap.golden.writer import Writer
from gradsnap.launch import collective
from gradsnap.observe.measure.statistics import Floats
from gradsnap.observe.records import StepRecord

_SLICE_ELEMENTS = 2**24


class Sketched(NamedTuple):
    shape: list[int]
    bands: list[int]
    cells: Floats
    rolled: list[Floats]  # the sketch of the tensor rolled by one along each axis


class NotFinite(InputError):
    """The reference has overflowed, or divided by zero."""


def write_result(
    writer: Writer, key: str, values: Tensor | None, group: str = "results"
) -> TensorEntry | None:
    if values is None:
        return None
    squares = _dot(values, values)
    if not math.isfinite(squares):
        if parse_key(key).kind in DIAGNOSTIC_KINDS:
            return None
        raise NotFinite(
            f"The result is not finite: {key} holds NaN or infinity. Check the model and the data."
        )
    if parse_key(key).kind == "loss":
        writer.manifest.losses.append(_short(float(values)))
    entry = writer.add(group, key, values)
    entry.norm, entry.largest = _short(math.sqrt(squares)), _short(float(values.abs().max()))
    entry.rolled = []
    for axis in range(values.ndim if squares else 0):
        scale_error = _dot(values.roll(1, axis), values) / squares - 1
        # A tensor that is constant along an axis is still right when rolled.
        if scale_error < -1e-6:
            entry.rolled.append([_short(math.sqrt(-2 * scale_error), 3), _short(scale_error, 3)])
    return entry


def write_sketch(writer: Writer, key: str, sketch: Sketched) -> None:
    if collective.rank():
        return
    cells = torch.from_numpy(sketch.cells)
    entry = write_result(writer, key, cells.float())
    assert entry is not None
    entry.shape, entry.bands, entry.rolled = sketch.shape, sketch.bands, []
    if not entry.norm:
        return
    for rolled in map(torch.from_numpy, sketch.rolled):
        change, squares = rolled - cells, _dot(cells, cells)
        if (error := math.sqrt(_dot(change, change) / squares)) > 1e-3:
            entry.rolled.append([_short(error, 3), _short(_dot(change, cells) / squares, 3)])


def write_routers(writer: Writer, ranks: list[StepRecord], step: int, group: str = "results") -> None:
    """Each router's choices and scores, for the tokens of all ranks."""
    for kind, name in dict.fromkeys(name for rank in ranks for name in rank.routers):
        rows = np.concatenate([rank.routers[kind, name] for rank in ranks if (kind, name) in rank.routers])
        writer.add(group, key_of(kind, name, step), torch.from_numpy(rows))


def _dot(one: Tensor, other: Tensor) -> float:
    pairs = zip(one.reshape(-1).split(_SLICE_ELEMENTS), other.reshape(-1).split(_SLICE_ELEMENTS), strict=True)
    return float(sum(torch.dot(left.double(), right.double()) for left, right in pairs))


def _short(value: float, digits: int = 7) -> float:
    return float(f"{value:.{digits}g}")
