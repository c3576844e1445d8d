"""The arithmetic of a sketch, on the device that holds the values.

Each axis is cut into bands, and each slice along it has a random factor. A cell is the sum of the elements where
some bands cross, each times its slices' factors. That is linear, so the sketches of a tensor's pieces add.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn import functional

from gradsnap.golden.generator import uniform
from gradsnap.golden.keys import SKETCHED_KINDS, parse_key
from gradsnap.observe.measure.statistics import Floats
from gradsnap.observe.snapshot.pieces import Piece

Shape = tuple[int, ...]

_MOST_WHOLE_ELEMENTS = 2**13
_CELLS, _COARSE_CELLS = 2**12, 2**6
_CELLS_OF_A_TOKEN = 64
# A matrix product adds up to this many terms, in any order. Longer sums would round more than a gradient does.
_RUN = 128
# Each axis of each tensor takes its factors from one sequence, at one of these many places.
_PLACES, _PLACE_STRIDE = 2**14, 16
_UNIT_VARIANCE = math.sqrt(12 / 13)
# What has to be copied, to convert or to weight it, goes in slabs.
_SLAB_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}


class Item(NamedTuple):
    key: str
    bands: Shape  # their width on each axis
    piece: Piece
    in_fp64: bool = False  # even if its values are not


class _Slab(NamedTuple):
    """How to sketch one box. Made once, since on a GPU the calls cost as much as a small tensor's arithmetic."""

    cut: tuple[slice, ...] | None  # of the piece
    runs: Tensor | None  # one axis's factors, for the matrix product that reads the values
    folded: Shape  # the values' shape in that product
    unfolded: Shape | None  # its result's, if it must be told
    factors: list[Tensor]  # of the other axes
    padding: list[int]  # to whole bands
    banded: Shape  # for each axis, its bands and their width
    cells: tuple[slice, ...]  # of the piece's cells


def choose_bands(key: str, shape: Sequence[int], coarse: bool = False) -> list[int] | None:
    """Their width on each axis, or None for a result to store whole. Powers of two line up with heads and shards."""
    kind, cells, widths = parse_key(key).kind, _CELLS, [1] * len(shape)
    if coarse:  # even a small tensor, which is then its own sketch. That is measured with no file to read
        cells = _COARSE_CELLS
    if kind not in SKETCHED_KINDS or math.prod(shape) <= (1 if coarse else _MOST_WHOLE_ELEMENTS):
        return None
    axes = sorted(range(len(shape)), key=lambda axis: shape[axis])
    if kind == "logits":  # each token keeps its own row, to tell which are wrong
        cells, axes = _CELLS_OF_A_TOKEN, [axis for axis in axes if axis]
        if math.prod(shape[1:]) <= 2 * cells:
            return None
    for done, axis in enumerate(axes):
        while (count := -(-shape[axis] // widths[axis])) ** (len(axes) - done) > cells:
            widths[axis] *= 2
        cells //= count
    return widths


@functools.lru_cache(maxsize=2**12)
def cells_under(bands: Shape, offset: Shape, shape: Shape) -> tuple[slice, ...]:
    spans = zip(bands, offset, shape, strict=True)
    return tuple(slice(at // width, -(-(at + size) // width)) for width, at, size in spans)


def empty_cells(bands: Shape, offset: Shape, shape: Shape) -> Floats:
    return np.zeros([span.stop - span.start for span in cells_under(bands, offset, shape)])


@np.errstate(invalid="ignore")
def sketch_pieces(items: Sequence[Item]) -> list[Floats]:
    """Each piece's share of the cells under it."""
    queued = queue_sketches(items)
    found = [empty_cells(bands, piece.offset, tuple(piece.values.shape)) for _, bands, piece, _ in items]
    for numbers, flat in queued:
        values, at = flat.cpu().numpy(), 0
        for number, cells in numbers:
            target = found[number][cells]
            target += values[at : at + target.size].reshape(target.shape)
            at += target.size
    for item, sums in zip(items, found, strict=True):
        if item.piece.divisor != 1:
            sums /= item.piece.divisor
    return found


@torch.no_grad()
def queue_sketches(items: Sequence[Item]) -> list[tuple[list[tuple[int, tuple[slice, ...]]], Tensor]]:
    """For each device: the item and cells of each slab, and their sums end to end. It waits for no GPU."""
    places: dict[torch.device, list[tuple[int, tuple[slice, ...]]]] = {}
    sums: dict[torch.device, list[Tensor]] = {}
    with _true_fp32():
        for number, (key, bands, piece, in_fp64) in enumerate(items):
            values, device = piece.values, piece.values.device
            dtype = torch.float64 if in_fp64 or values.dtype == torch.float64 else torch.float32
            in_place = values.dtype == dtype and values.is_contiguous()
            for slab in _slabs(key, bands, piece.offset, values.shape, in_place, device, dtype):
                part = values if slab.cut is None else values[slab.cut]
                places.setdefault(device, []).append((number, slab.cells))
                sums.setdefault(device, []).append(_sketch(part if in_place else part.to(dtype), slab))
    return [(places[device], torch.cat(sums[device])) for device in places]


def _sketch(values: Tensor, slab: _Slab) -> Tensor:
    if slab.runs is not None:
        product = torch.bmm if len(slab.folded) == 3 else torch.matmul  # which takes twice as long to call
        values = product(slab.runs, values.reshape(slab.folded))
    if slab.unfolded is not None:
        values = values.view(slab.unfolded)
    for factors in slab.factors:
        values = values * factors
    if slab.padding:
        values = functional.pad(values, slab.padding)
    return values.reshape(slab.banded).sum(tuple(range(1, len(slab.banded), 2))).reshape(-1)


@contextlib.contextmanager
def _true_fp32() -> Iterator[None]:
    """A user's flags and autocast would round the values to 10 bits or fewer."""
    backends: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    with contextlib.ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        for flags in (backend.matmul for backend in backends):
            if flags.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
                flags.fp32_precision = "ieee"
        yield


def factors_of(
    key: str, axis: int, start: int, count: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Of either sign and many sizes, so that no two slices can change places unseen."""
    start += xxhash.xxh3_64_intdigest(f"{key}/{axis}".encode()) % _PLACES * _PLACE_STRIDE
    length = max(2 * _PLACES * _PLACE_STRIDE, 1 << (start + count).bit_length())
    return _all_factors(length, device, dtype)[start : start + count]


@functools.cache
def _all_factors(length: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    drawn = uniform("sketch", 0, length, "cpu")
    return (drawn + drawn.sign() / 2).mul_(_UNIT_VARIANCE).to(device, dtype)


@functools.lru_cache(maxsize=2**14)
def _slabs(
    key: str,
    bands: Shape,
    offset: Shape,
    shape: Shape,
    in_place: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> list[_Slab]:
    # The product runs down the axis that it shrinks most, and needs long rows across it.
    able = [axis for axis, width in enumerate(bands) if width > 1 and math.prod(shape[axis + 1 :]) >= 16]
    lead = max(able, key=lambda axis: min(bands[axis], shape[axis], _RUN), default=None)
    units = [math.gcd(width, _RUN) if axis == lead else 1 for axis, width in enumerate(bands)]
    spans = []
    for at, size, unit in zip(offset, shape, units, strict=True):
        # Whole runs, and the part of one at either end.
        edges = {at, min(at + size, -(-at // unit) * unit), max(at, (at + size) // unit * unit), at + size}
        spans.append([range(*pair) for pair in itertools.pairwise(sorted(edges))])
    reads_once = in_place and lead is not None and units[lead] >= 16
    most = 2**30 if reads_once else _SLAB_ELEMENTS.get(device.type, _SLAB_ELEMENTS["cpu"])
    boxes = [half for box in itertools.product(*spans) for half in _halved(box, units, most)]
    origin, slabs = cells_under(bands, offset, shape), []
    for box in boxes:
        sizes, padding, banded, cells = [len(span) for span in box], list[int](), list[int](), []
        weights = {
            axis: factors_of(key, axis, span.start, len(span), device, dtype)
            for axis, span in enumerate(box)
            if bands[axis] > 1
        }
        runs, folded, unfolded = None, tuple(sizes), None
        if lead is not None:
            run = min(units[lead], sizes[lead])
            sizes[lead] //= run
            runs = weights.pop(lead).view(-1, 1, run)
            folded = (*sizes[: lead + 1], run, math.prod(sizes[lead + 1 :]))
        for span, size, unit, width, first in zip(box, sizes, units, bands, origin, strict=True):
            start, width = span.start // unit, width // unit
            count = (start + size - 1) // width - start // width + 1
            padding[:0] = [start % width, -(start + size) % width] if count > 1 else [0, 0]
            banded += [count, width if count > 1 else size]
            cells.append(slice(start // width - first.start, start // width - first.start + count))
        if lead is not None and (any(padding) or len(sizes) != 2):
            unfolded = tuple(sizes)
        cut = tuple(slice(span.start - at, span.stop - at) for span, at in zip(box, offset, strict=True))
        others = [factors.view(-1, *[1] * (len(sizes) - axis - 1)) for axis, factors in weights.items()]
        slab = _Slab(
            cut,
            runs,
            folded,
            unfolded,
            others,
            padding if any(padding) else padding[:0],
            tuple(banded),
            tuple(cells),
        )
        slabs.append(slab if len(boxes) > 1 else slab._replace(cut=None))
    return slabs


def _halved(box: tuple[range, ...], units: list[int], most: int) -> Iterator[tuple[range, ...]]:
    if math.prod(map(len, box)) <= most:
        yield box
        return
    axis = next(axis for axis, span in enumerate(box) if len(span) > units[axis])
    middle = len(box[axis]) // units[axis] // 2 * units[axis]
    for half in (box[axis][:middle], box[axis][middle:]):
        yield from _halved((*box[:axis], half, *box[axis + 1 :]), units, most)
