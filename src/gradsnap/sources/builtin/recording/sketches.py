"""Sketch the trusted step's large results, which no rank then has to hold whole."""

from collections.abc import Iterator

import numpy as np

from gradsnap.calibrate.results import Sketched
from gradsnap.golden.keys import SKETCHED_KINDS, parse_key
from gradsnap.observe.measure.sketched import add_up
from gradsnap.observe.measure.sketching import choose_bands
from gradsnap.observe.measure.statistics import Floats
from gradsnap.observe.measure.tiling import tile
from gradsnap.observe.snapshot.pieces import Piece, Snapshot


def sketch_results(snapshot: Snapshot) -> dict[str, Sketched]:
    """Collective."""
    pieces = {key: held for key, held in snapshot.pieces.items() if parse_key(key).kind in SKETCHED_KINDS}
    tilings = tile({key: held for key, held in pieces.items() if held[0].offset}, {})
    bands = {key: found for key, tiling in tilings.items() if (found := choose_bands(key, tiling.shape))}
    sums = add_up({key: tilings[key] for key in bands}, bands)
    sketches = {key: Sketched(list(tilings[key].shape), bands[key], sums[key].cells, []) for key in bands}
    for axis in range(max(map(len, bands.values()), default=0)):
        shapes = {key: sketch.shape for key, sketch in sketches.items() if axis < len(sketch.shape)}
        moved = {
            key: [part for piece in tilings[key].own for part in _rolled(piece, axis, shape[axis])]
            for key, shape in shapes.items()
        }
        for key, summed in add_up(tile(moved, shapes), bands).items():
            sketches[key].rolled.append(summed.cells)
    return sketches


def stacked_sketches(snapshot: Snapshot) -> dict[str, Floats]:
    """Each one's cells and then its rolled ones, in a form that adds over micro-batches."""
    return {key: np.stack([found.cells, *found.rolled]) for key, found in sketch_results(snapshot).items()}


def unstacked(key: str, stack: Floats, shape: list[int]) -> Sketched:
    return Sketched(shape, choose_bands(key, shape) or [], stack[0], list(stack[1:]))


def _rolled(piece: Piece, axis: int, length: int) -> Iterator[Piece]:
    at, size = piece.offset[axis], piece.values.shape[axis]
    staying = size - (at + size == length)
    for start, count, to in ((0, staying, at + 1), (staying, size - staying, 0)):
        if count:
            offset = (*piece.offset[:axis], to, *piece.offset[axis + 1 :])
            yield Piece(piece.values.narrow(axis, start, count), offset, piece.divisor)
