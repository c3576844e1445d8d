"""Measure against tensors that are stored as sketches. Each rank sketches its own pieces, and the sums add."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradsnap.errors import CouldNotRun
from gradsnap.golden.reader import Reader
from gradsnap.launch import collective
from gradsnap.observe.measure.full import HEAT_MAP_CELLS, FullMeasurer
from gradsnap.observe.measure.ranks import Elementwise, Measurement, measure
from gradsnap.observe.measure.sketching import Item, cells_under, empty_cells, sketch_pieces
from gradsnap.observe.measure.statistics import (
    CROSS,
    ERROR,
    GOLDEN,
    Box,
    Floats,
    Part,
    Sketch,
    Stats,
    spread_over_rows,
)
from gradsnap.observe.measure.tiling import Copy, Tiling, tile, tile_boxes
from gradsnap.observe.snapshot.pieces import Snapshot


class Cells(NamedTuple):
    """One piece's share of a sketch."""

    box: Box
    values: Floats


@dataclass
class Summed:
    """One tensor's sketch, from the first copy of each box."""

    tiling: Tiling
    bands: tuple[int, ...]
    cells: Floats
    own: dict[Copy, Floats]  # the sketch of each copy that is in this process
    replicated: dict[Box, Floats] = field(default_factory=dict)  # that of each box that has several copies

    def own_copies(self, box: Box) -> Iterator[tuple[Copy, Floats]]:
        return ((copy, self.own[copy]) for copy in self.tiling.copies[box] if copy in self.own)


def measure_against(snapshot: Snapshot, reader: Reader, elementwise: Elementwise = None) -> Measurement:
    """In whatever form the golden stores each tensor. Collective, and the same on every rank."""
    entries = {key: entry for key, entry in reader.manifest.tensors.items() if entry.bands}
    whole = {key: held for key, held in snapshot.pieces.items() if key not in entries}
    measurement = measure(dataclasses.replace(snapshot, pieces=whole), FullMeasurer(reader), elementwise)
    if entries:
        pieces = {key: held for key, held in snapshot.pieces.items() if key in entries}
        tilings = tile(pieces, {key: entries[key].shape for key in entries})
        sums = add_up(tilings, {key: entries[key].bands or [] for key in tilings})
        measurement.stats |= sketch_stats(sums, snapshot.sketches, reader)
    return measurement


def sketch_stats(sums: dict[str, Summed], ready: dict[str, Tensor], reader: Reader) -> dict[str, Stats]:
    """Against the golden's sketches. `ready` are some that needed no adding up. Collective."""
    stored = collective.fail_together(lambda: reader.stored_arrays([*sums, *ready]))
    goldens, found = {key: cells.astype(np.float64) for key, cells in stored.items()}, {}
    with np.errstate(invalid="ignore", over="ignore"):
        counted, gaps = _take_worst_replicas(sums, goldens)
        for key, summed in sums.items():
            stats = found[key] = stats_of(summed.cells, goldens[key], summed.tiling.shape, summed.bands)
            stats.uncovered_rows = summed.tiling.uncovered_rows
            stats.replica_gap = gaps[key] if stats.finite else 0.0
            stats.parts = [outline(stats, box, copy.rank) for box, copy in counted[key].items()]
        for key, cells in ready.items():
            entry = reader.manifest.tensors[key]
            found[key] = stats_of(
                cells.double().numpy(), goldens[key], tuple(entry.shape), tuple(entry.bands or ())
            )
    return found


def add_up(tilings: dict[str, Tiling], bands: dict[str, list[int]]) -> dict[str, Summed]:
    """Sketch this rank's pieces, and add all ranks'. Collective."""
    items = [Item(key, tuple(bands[key]), piece) for key, tiling in tilings.items() for piece in tiling.own]
    sketches, rank = iter(collective.fail_together(lambda: sketch_pieces(items))), collective.rank()
    own = {key: {Copy(rank, n): next(sketches) for n in range(len(t.own))} for key, t in tilings.items()}
    return _add_copies(tilings, bands, own)


def add_cells(
    ranks: list[dict[str, list[Cells]]], shapes: dict[str, list[int]], bands: dict[str, list[int]]
) -> dict[str, Summed]:
    """Add what ranks have sketched each by itself, and sent here."""
    if apart := misaligned(ranks, shapes):
        raise CouldNotRun(
            f"The ranks hold parts of {min(apart)} that do not line up, so their sketches do not add. Record without "
            "--sketch, and on one rank."
        )
    tilings = _tilings(ranks, shapes)
    own: dict[str, dict[Copy, Floats]] = {key: {} for key in tilings}
    for key in tilings:
        for rank, held in enumerate(ranks):
            own[key] |= {Copy(rank, n): cells.values for n, cells in enumerate(held.get(key, []))}
    return _add_copies(tilings, bands, own)


def _tilings(ranks: list[dict[str, list[Cells]]], shapes: dict[str, list[int]]) -> dict[str, Tiling]:
    return tile_boxes([{key: [c.box for c in held] for key, held in rank.items()} for rank in ranks], shapes)


def misaligned(ranks: list[dict[str, list[Cells]]], shapes: dict[str, list[int]]) -> set[str]:
    """The tensors of which ranks hold boxes that overlap only in part."""
    tilings = _tilings(ranks, shapes)
    return {key for key in tilings if any(tiles != [box] for box, tiles in tilings[key].tiles.items())}


@np.errstate(invalid="ignore")
def _add_copies(
    tilings: dict[str, Tiling], bands: dict[str, list[int]], own: dict[str, dict[Copy, Floats]]
) -> dict[str, Summed]:
    sums = {}
    for key, tiling in tilings.items():
        widths = tuple(bands[key])
        cells = empty_cells(widths, (0,) * len(widths), tiling.shape)
        summed = sums[key] = Summed(tiling, widths, cells, own[key])
        for box, (first, *others) in tiling.copies.items():
            is_here = first in summed.own
            if is_here:
                cells[cells_under(widths, *box)] += summed.own[first]
            if others:
                summed.replicated[box] = summed.own[first].copy() if is_here else empty_cells(widths, *box)
    collective.reduce_in_place([a for s in sums.values() for a in (s.cells, *s.replicated.values())])
    return sums


def _take_worst_replicas(
    sums: dict[str, Summed], goldens: dict[str, Floats]
) -> tuple[dict[str, dict[Box, Copy]], dict[str, float]]:
    """Put each box's worst copy in the place of its first. Returns the copies that count, and how far others lie."""
    counted = {key: {box: held[0] for box, held in s.tiling.copies.items()} for key, s in sums.items()}
    gaps = dict.fromkeys(sums, 0.0)
    if not any(summed.replicated for summed in sums.values()):
        return counted, gaps
    differing: list[
        tuple[str, Box, Copy, float, float]
    ] = []  # with the squared error that it adds, and its gap
    for key, summed in sums.items():
        for box, first in summed.replicated.items():
            error = (summed.cells - goldens[key])[cells_under(summed.bands, *box)]
            for copy, cells in summed.own_copies(box):
                if (change := cells - first).any():
                    added = float((change * (change + 2 * error)).sum())
                    gap = float(np.linalg.norm(change))
                    differing.append((key, box, copy, math.inf if math.isnan(added) else added, gap))
    worst, widest = dict[tuple[str, Box], float](), dict[tuple[str, Box], float]()
    for key, box, copy, added, gap in (found for held in collective.gather(differing) for found in held):
        widest[key, box] = max(widest.get((key, box), 0.0), gap)
        if added > worst.get((key, box), 0.0):
            worst[key, box], counted[key][box] = added, copy
    for (key, _), gap in widest.items():
        gaps[key] = math.hypot(gaps[key], gap)
    changes = {key: np.zeros_like(sums[key].cells) for key, _ in worst}
    for key, box in worst:
        for copy, cells in sums[key].own_copies(box):
            if copy == counted[key][box]:
                changes[key][cells_under(sums[key].bands, *box)] += cells - sums[key].replicated[box]
    collective.reduce_in_place(list(changes.values()))
    for key, change in changes.items():
        sums[key].cells += change
    return counted, gaps


def stats_of(cells: Floats, golden: Floats, shape: tuple[int, ...], bands: tuple[int, ...]) -> Stats:
    """A sketch is judged as a small tensor would be: a slice of it stands for a band."""
    products = np.empty((3, *golden.shape))
    error = np.subtract(cells, golden, out=products[ERROR])
    np.multiply(error, golden, out=products[CROSS])
    np.square(golden, out=products[GOLDEN])
    np.square(error, out=error)
    axes = range(1, products.ndim)
    sums = np.concatenate([products.sum(tuple(other for other in axes if other != axis)) for axis in axes], 1)
    return Stats(golden.shape, sums, sketch=Sketch(shape, bands, error.copy()))


def outline(stats: Stats, box: Box, rank: int) -> Part:
    """An outline, with the error of every cell that the box reaches into."""
    assert stats.sketch is not None
    cells = stats.sketch.squared_errors[cells_under(stats.sketch.bands, *box)]
    error = stats.error * stats.error if cells.shape == stats.shape else float(cells.sum())
    return Part(rank, *box, spread_over_rows([error, 0.0, 0.0], box[1]))


def sketch_heat_map(sketch: Sketch) -> list[list[float]]:
    """As a whole tensor's. A cell's square is, on average, the sum of its elements' squares."""
    squares = sketch.squared_errors / math.prod(sketch.bands)
    squares = squares.reshape(len(squares), -1, squares.shape[-1] if squares.ndim > 1 else 1).mean(1)
    for axis, length in enumerate(squares.shape):
        starts = np.unique(np.arange(HEAT_MAP_CELLS) * length // HEAT_MAP_CELLS)
        counts = np.expand_dims(np.diff(starts, append=length), 1 - axis)
        squares = np.add.reduceat(squares, starts, axis) / counts
    return np.sqrt(squares).tolist()
