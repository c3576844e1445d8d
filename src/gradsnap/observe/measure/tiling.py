"""Agree on who sketches what. Sketches add, so each element must be counted exactly once."""

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsnap.launch import collective
from gradsnap.observe.measure.statistics import Box, uncovered_rows
from gradsnap.observe.snapshot.pieces import Piece


class Copy(NamedTuple):
    rank: int
    number: int  # among that rank's pieces of the tensor


@dataclass
class Tiling:
    """Boxes that do not overlap, each with the pieces that hold it. Only `own` differs between ranks."""

    shape: tuple[int, ...]
    uncovered_rows: int
    tiles: dict[Box, list[Box]]  # that each piece's box is cut into
    copies: dict[Box, list[Copy]] = field(default_factory=dict)
    own: list[Piece] = field(default_factory=list)


def tile(pieces: dict[str, list[Piece]], shapes: dict[str, list[int]]) -> dict[str, Tiling]:
    """Collective. A tensor that is not in `shapes` reaches as far as its pieces do."""
    everyone = collective.gather({key: [box_of(piece) for piece in held] for key, held in pieces.items()})
    tilings = tile_boxes(everyone, shapes)
    for key, held in pieces.items():
        tiles = tilings[key].tiles
        tilings[key].own = [piece.within(*box) for piece in held for box in tiles[box_of(piece)]]
    return tilings


def tile_boxes(everyone: list[dict[str, list[Box]]], shapes: dict[str, list[int]]) -> dict[str, Tiling]:
    """From the boxes that each rank holds of each tensor."""
    tilings = {}
    for key in dict.fromkeys(key for held in everyone for key in held):
        ranks = [held.get(key, []) for held in everyone]
        boxes = tuple(dict.fromkeys(box for held in ranks for box in held))
        shape = tuple(shapes.get(key) or extent(boxes))
        tiling = tilings[key] = Tiling(shape, *_tiles(shape, boxes))
        for rank, held in enumerate(ranks):
            for number, part in enumerate(part for box in held for part in tiling.tiles[box]):
                tiling.copies.setdefault(part, []).append(Copy(rank, number))
    return tilings


def box_of(piece: Piece) -> Box:
    return tuple(map(int, piece.offset)), tuple(piece.values.shape)


def extent(boxes: tuple[Box, ...]) -> list[int]:
    ends = ([at + size for at, size in zip(*box, strict=True)] for box in boxes)
    return [max(axis) for axis in zip(*ends, strict=True)]


@functools.lru_cache(maxsize=256)
def _tiles(shape: tuple[int, ...], boxes: tuple[Box, ...]) -> tuple[int, dict[Box, list[Box]]]:
    """The rows with a hole, and each box cut so that any two are the same or apart."""
    uncovered = uncovered_rows(shape, boxes)
    if not uncovered and sum(math.prod(size) for _, size in boxes) == math.prod(shape):
        return 0, {box: [box] for box in boxes}
    edges = [
        sorted({edge for at, size in boxes for edge in (at[axis], at[axis] + size[axis])})
        for axis in range(len(shape))
    ]

    def cut(box: Box) -> list[Box]:
        inside = (
            [e for e in cuts if at <= e <= at + size] for cuts, at, size in zip(edges, *box, strict=True)
        )
        tiles = itertools.product(*map(itertools.pairwise, inside))
        return [(tuple(a for a, _ in spans), tuple(b - a for a, b in spans)) for spans in tiles]

    return uncovered, {box: cut(box) for box in boxes}
