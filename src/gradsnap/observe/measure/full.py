"""Measure against tensors that are stored whole. Each rank reads only the rows that it holds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gradsnap.golden.manifest import TensorEntry
from gradsnap.golden.reader import Reader
from gradsnap.launch import collective
from gradsnap.observe.measure.ranks import Elementwise
from gradsnap.observe.measure.statistics import Part, Stats, working_shape
from gradsnap.observe.measure.summing import SliceSums
from gradsnap.observe.snapshot.pieces import Piece, Snapshot

HEAT_MAP_CELLS = 32
_SMALL_ELEMENTS = 2**17


@dataclass
class FullMeasurer:
    reader: Reader

    def shape(self, key: str) -> tuple[int, ...]:
        return working_shape(self.reader.manifest.tensors[key].shape)

    @torch.no_grad()
    def parts(self, snapshot: Snapshot, elementwise: Elementwise) -> dict[str, list[Part]]:
        pieces = {key: held for key, held in snapshot.pieces.items() if key in self.reader.manifest.tensors}
        parts: dict[str, list[Part]] = {}
        for key, held in pieces.items():
            shapes = [working_shape(tuple(piece.values.shape)) for piece in held]
            parts[key] = [
                Part(collective.rank(), piece.offset or (0,), shape, np.zeros((3, sum(shape))))
                for piece, shape in zip(held, shapes, strict=True)
            ]
        sums = SliceSums(elementwise)
        for key, index, first_row, candidate, golden in _overlaps(pieces, self.reader):
            sums.add(parts[key][index], first_row, candidate, golden)
        sums.flush()
        return parts

    @torch.no_grad()
    def heat_map(self, snapshot: Snapshot, key: str, stats: Stats) -> list[list[float]]:
        rows, columns = stats.shape[0], stats.shape[-1] if len(stats.shape) > 1 else 1
        grid = (min(rows, HEAT_MAP_CELLS), min(columns, HEAT_MAP_CELLS))
        held = counted_pieces(snapshot, key, stats)

        def local() -> np.ndarray:
            cells = torch.zeros(2, *grid, dtype=torch.float64, device="cpu")
            for _, index, first_row, candidate, golden in _overlaps({key: held}, self.reader):
                squares = (candidate - golden).square()
                width = squares.shape[-1] if squares.ndim > 1 else 1
                squares = squares.reshape(len(squares), -1, width).mean(1)
                offset = held[index].offset or (0,)
                down = (torch.arange(len(squares), device="cpu") + offset[0] + first_row) * grid[0] // rows
                first_column = offset[-1] if len(offset) > 1 else 0
                across = (torch.arange(width, device=squares.device) + first_column) * grid[1] // columns
                for total, values in zip(cells, (squares, torch.ones_like(squares)), strict=True):
                    narrow = values.new_zeros(len(values), grid[1]).index_add_(1, across, values)
                    total.index_add_(0, down, narrow.cpu().double())
            return cells.numpy()

        cells = collective.fail_together(local)
        collective.reduce_in_place([cells])
        squares, counts = cells
        return np.sqrt(squares / np.maximum(counts, 1)).tolist()


def counted_pieces(snapshot: Snapshot, key: str, stats: Stats) -> list[Piece]:
    """This rank's pieces among the replicas that `stats` was judged on."""
    counted = {(part.offset, part.shape) for part in stats.parts if part.rank == collective.rank()}
    if stats.sketch is not None:  # pieces that overlap were cut
        return [
            piece.within(offset, shape)
            for piece in snapshot.pieces.get(key, [])
            for offset, shape in counted
            if all(s.start <= at <= s.stop - n for s, at, n in zip(piece.box, offset, shape, strict=True))
        ]
    return [
        piece
        for piece in snapshot.pieces.get(key, [])
        if (piece.offset or (0,), working_shape(tuple(piece.values.shape))) in counted
    ]


def _overlaps(
    pieces: dict[str, list[Piece]], reader: Reader
) -> Iterator[tuple[str, int, int, Tensor, Tensor]]:
    """Key, piece number, the piece's first row, and the candidate's and the golden's values there."""
    # Small tensors cost calls and no reading, so they go first, while threads read the large ones ahead.
    keys = sorted(pieces, key=lambda key: math.prod(reader.manifest.tensors[key].shape) > _SMALL_ELEMENTS)
    windows = [w for key in keys for w in reader.windows(key, (piece.rows for piece in pieces[key]))]
    devices = {piece.values.device for held in pieces.values() for piece in held}
    device = max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu"))
    for window, golden in reader.stream(windows, device):
        dtype = _arithmetic_dtype(reader.manifest.tensors[window.key])
        for index, piece in enumerate(pieces[window.key]):
            if found := piece.overlap(window.start, golden):
                candidate = _converted(found[1], golden.device, dtype)
                if piece.divisor != 1:
                    candidate = candidate / piece.divisor
                yield window.key, index, found[0], candidate, _converted(found[2], golden.device, dtype)


def _converted(values: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return values if (values.device, values.dtype) == (device, dtype) else values.to(device, dtype)


def _arithmetic_dtype(entry: TensorEntry) -> torch.dtype:
    """fp32, unless the squares of this tensor's rounding errors would leave its range."""
    if entry.norm is None:
        return torch.float32
    typical = entry.norm / math.sqrt(math.prod(entry.shape))
    return torch.float32 if 1e-9 < typical < 1e9 else torch.float64
