"""Sums that describe a candidate c against a golden g, and that add across shards.

With e = c - g, each tensor keeps Σe², Σe·g and Σg² for every slice along every axis.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Box = tuple[tuple[int, ...], tuple[int, ...]]  # offset and shape
ERROR, CROSS, GOLDEN = range(3)
# Fewer elements than this give too rough an estimate of a block's noise.
MIN_BLOCK_ELEMENTS = 16


@dataclass
class Part:
    """The sums for one box of one tensor, on one rank."""

    rank: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    sums: Floats  # [3, sum(shape)]: axis after axis
    violations: int = 0  # elements outside rtol and atol
    largest_error: float = 0.0

    @property
    def squared_error(self) -> float:
        total = float(self.sums[ERROR, : self.shape[0]].sum())
        return total if math.isfinite(total) else math.inf


class Sketch(NamedTuple):
    shape: tuple[int, ...]  # of the tensor itself
    bands: tuple[int, ...]  # their width on each axis
    squared_errors: Floats  # for each cell


@dataclass
class Stats:
    """One tensor, all ranks merged. Of several replicas, the worst counts."""

    shape: tuple[int, ...]
    sums: Floats  # as a part's
    parts: list[Part] = field(default_factory=list)
    uncovered_rows: int = 0
    replica_gap: float = 0.0  # a lower bound on the distance between two replicas
    sketch: Sketch | None = None  # if `shape` and `sums` are a sketch's. `parts` are still the tensor's boxes

    @property
    def axes(self) -> list[Floats]:
        """For each axis, a view of its sums."""
        edges = itertools.accumulate(self.shape, initial=0)
        return [self.sums[:, start:stop] for start, stop in itertools.pairwise(edges)]

    def slices(self, axis: int, first: int, last: int) -> tuple[int, int]:
        """The first and last of the tensor's own slices that these of `axes` stand for."""
        if self.sketch is None:
            return first, last
        width = self.sketch.bands[axis]
        return first * width, min((last + 1) * width, self.sketch.shape[axis]) - 1

    def describe(self, axis: int, first: int, last: int) -> str:
        return describe_slices(self.shape, axis, *self.slices(axis, first, last))

    # These two are asked for many times, so `sums` must be complete before anything is read.
    @functools.cached_property
    @np.errstate(invalid="ignore")
    def _totals(self) -> list[float]:
        return self.sums[:, : self.shape[0]].sum(1).tolist()

    @functools.cached_property
    def _blocks(self) -> tuple[Floats, Floats]:
        starts, blocks = block_starts(self.shape), self.sums
        if sum(map(len, starts)) < sum(self.shape):
            with np.errstate(invalid="ignore"):
                pooled = [np.add.reduceat(sums, at, 1) for sums, at in zip(self.axes, starts, strict=True)]
            blocks = np.concatenate(pooled, 1)
        norms = np.sqrt(blocks[::2])  # the error's and the golden's
        norms.flags.writeable = False
        return norms[0], norms[1]

    @property
    def error(self) -> float:
        return math.sqrt(self._totals[ERROR])

    @property
    def cross(self) -> float:
        return self._totals[CROSS]

    @property
    def norm(self) -> float:
        return math.sqrt(self._totals[GOLDEN])

    @property
    def finite(self) -> bool:
        return math.isfinite(self._totals[ERROR])

    @property
    def scale_error(self) -> float:
        """The fitted scale ⟨c,g⟩/⟨g,g⟩, less one."""
        return self.cross / self._totals[GOLDEN] if self.norm else 0.0

    def candidate_squares(self, axis: int) -> Floats:
        sums = self.axes[axis]
        return np.maximum(sums[ERROR] + 2 * sums[CROSS] + sums[GOLDEN], 0)

    @property
    def candidate_norm(self) -> float:
        return math.sqrt(self.candidate_squares(0).sum())

    @property
    def block_errors(self) -> Floats:
        """The error's norm in each block of slices, axis after axis."""
        return self._blocks[0]

    @property
    def block_norms(self) -> Floats:
        """The same of the golden."""
        return self._blocks[1]


def spread_over_rows(totals: Sequence[float], shape: tuple[int, ...]) -> Floats:
    """An outline's sums, which take no memory: each row has an even share of the three totals."""
    shares = np.array([total / shape[0] for total in totals])
    return np.ndarray((3, sum(shape)), buffer=shares.tobytes(), strides=(shares.itemsize, 0))


def working_shape(shape: list[int] | tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape) or (1,)


@functools.lru_cache(maxsize=256)
def block_starts(shape: tuple[int, ...]) -> list[NDArray[np.int64]]:
    """For each axis, the first slice of each block. The last block takes what is left over."""
    widths = [-(-MIN_BLOCK_ELEMENTS * length // math.prod(shape)) for length in shape]
    return [np.arange(max(1, length // width)) * width for length, width in zip(shape, widths, strict=True)]


def describe_slices(shape: tuple[int, ...], axis: int, first: int, last: int) -> str:
    noun = (
        "element" if len(shape) == 1 else ("row", "column")[axis] if len(shape) == 2 else f"axis {axis} slice"
    )
    return f"{noun} {first}" if first == last else f"{noun}s {first} to {last}"


def block_span(shape: tuple[int, ...], block: int) -> tuple[int, int, int]:
    """A block's axis, first slice and last slice."""
    for axis, starts in enumerate(block_starts(shape)):
        if block < len(starts):
            end = starts[block + 1] if block + 1 < len(starts) else shape[axis]
            return axis, int(starts[block]), int(end) - 1
        block -= len(starts)
    raise IndexError(block)


def merge(shape: tuple[int, ...], parts: list[Part]) -> Stats:
    """A lone part that is the whole tensor shares its sums with the result."""
    if [(part.offset, part.shape) for part in parts] == [((0,) * len(shape), shape)]:
        return Stats(shape, parts[0].sums, parts[:])
    replicas: dict[tuple[tuple[int, ...], tuple[int, ...]], list[Part]] = {}
    for part in parts:
        replicas.setdefault((part.offset, part.shape), []).append(part)
    stats = Stats(shape, np.zeros((3, sum(shape))))
    axes, squared_gap = stats.axes, 0.0
    with np.errstate(invalid="ignore"):
        for copies in replicas.values():
            worst = max(copies, key=lambda part: (part.violations, part.squared_error))
            stats.parts.append(worst)
            start = 0
            for axis, (at, length) in enumerate(zip(worst.offset, worst.shape, strict=True)):
                axes[axis][:, at : at + length] += worst.sums[:, start : start + length]
                start += length
            squared_gap += max(
                (_squared_gap(worst, other) for other in copies if other is not worst), default=0
            )
    stats.uncovered_rows = uncovered_rows(shape, [(part.offset, part.shape) for part in stats.parts])
    stats.replica_gap = math.sqrt(squared_gap) if math.isfinite(squared_gap) else 0.0
    return stats


def uncovered_rows(shape: tuple[int, ...], boxes: Sequence[Box]) -> int:
    """Rows with an element that lies in no box. Boxes may overlap, so their sizes do not tell."""
    if any(size == shape for _, size in boxes):
        return 0
    spans = [[(at, at + size) for at, size in zip(*box, strict=True)] for box in boxes]
    # The boxes' edges cut the tensor into cells, each wholly inside or outside every box.
    edges = [
        np.unique([0, size, *(e for span in spans for e in span[axis])]) for axis, size in enumerate(shape)
    ]
    covered = np.zeros([len(cuts) - 1 for cuts in edges], dtype=bool)
    for span in spans:
        covered[tuple(slice(*cuts.searchsorted(ends)) for cuts, ends in zip(edges, span, strict=True))] = True
    return int(np.diff(edges[0])[~covered.reshape(len(covered), -1).all(1)].sum())


def _squared_gap(one: Part, other: Part) -> float:
    """Each row's error splits into a part along the golden and a part across it. Compare both."""
    rows = one.shape[0]
    length = np.sqrt(one.sums[GOLDEN, :rows])
    along = [
        np.divide(p.sums[CROSS, :rows], length, out=np.zeros(rows), where=length > 0) for p in (one, other)
    ]
    across = [
        np.sqrt(np.maximum(p.sums[ERROR, :rows] - a**2, 0)) for p, a in zip((one, other), along, strict=True)
    ]
    return float(((along[0] - along[1]) ** 2 + (across[0] - across[1]) ** 2).sum())
