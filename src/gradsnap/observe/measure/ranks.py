"""From a snapshot to statistics: each rank sums over what it holds, and only the sums cross ranks.

They are added on the way, so that no rank holds every rank's. Only an outline of each part goes to all.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from gradsnap.launch import collective
from gradsnap.observe.measure.statistics import Floats, Part, Stats, merge, spread_over_rows
from gradsnap.observe.snapshot.pieces import Problem, Snapshot

Elementwise = tuple[float, float] | None  # rtol and atol, where elements are judged one by one
_Box = tuple[str, tuple[int, ...], tuple[int, ...]]  # key, offset and shape


class Measurer(Protocol):
    """Holds a snapshot against a golden in whatever form that is stored."""

    def parts(self, snapshot: Snapshot, elementwise: Elementwise) -> dict[str, list[Part]]:
        """This rank's sums. Not collective."""

    def shape(self, key: str) -> tuple[int, ...]:
        """Of what those sums describe."""

    def heat_map(self, snapshot: Snapshot, key: str, stats: Stats) -> list[list[float]]:
        """Root-mean-square error on a coarse grid over the first and last axes. Collective."""


class RankSums(NamedTuple):
    parts: dict[str, list[Part]]
    problems: dict[str, Problem]
    not_given: set[str]


@dataclass
class Measurement:
    """A snapshot against a golden, all ranks together."""

    stats: dict[str, Stats] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)
    not_given: set[str] = field(default_factory=set)


def measure(snapshot: Snapshot, measurer: Measurer, elementwise: Elementwise = None) -> Measurement:
    """What `combine` gives for all ranks' sums. Collective, and the same on every rank.

    On several ranks `Stats.parts` are outlines: a part's totals are right, but spread evenly over its rows.
    """
    own = collective.fail_together(lambda: measurer.parts(snapshot, elementwise))
    if collective.world_size() == 1:
        return combine([RankSums(own, snapshot.problems, snapshot.not_given)], measurer)
    totals = {key: [_totals(part) for part in parts] for key, parts in own.items()}
    ranks = collective.gather(RankSums(totals, snapshot.problems, snapshot.not_given))
    copies = collections.Counter[_Box]()
    for held in ranks:
        for key, part in _each(held.parts):
            part.sums = spread_over_rows(part.sums[:, 0].tolist(), part.shape)
            copies[key, part.offset, part.shape] += 1
    # Outlines settle what is covered, and which of several replicas counts.
    measurement = combine(ranks, measurer)
    counted = {id(part) for stats in measurement.stats.values() for part in stats.parts}
    outlines = ranks[collective.rank()].parts
    own_counted = {
        key: [part for part, outline in zip(parts, outlines[key], strict=True) if id(outline) in counted]
        for key, parts in own.items()
    }
    _add_axes(measurement.stats, own_counted)
    _find_gaps(measurement.stats, [box for box, count in copies.items() if count > 1], own, own_counted)
    return measurement


def combine(ranks: Iterable[RankSums], measurer: Measurer) -> Measurement:
    measurement, found = Measurement(), dict[str, list[Part]]()
    for held, problems, not_given in ranks:
        measurement.problems = problems | measurement.problems
        measurement.not_given |= not_given
        for key, some in held.items():
            found.setdefault(key, []).extend(some)
    measurement.stats = {key: merge(measurer.shape(key), some) for key, some in found.items()}
    return measurement


def _each(parts: dict[str, list[Part]]) -> Iterable[tuple[str, Part]]:
    return ((key, part) for key, some in parts.items() for part in some)


def _row_sums(part: Part) -> Floats:
    return part.sums[:, : part.shape[0]]


@np.errstate(invalid="ignore")
def _totals(part: Part) -> Part:
    return dataclasses.replace(part, sums=_row_sums(part).sum(1, keepdims=True))


def _add_axes(stats: dict[str, Stats], own_counted: dict[str, list[Part]]) -> None:
    for key, whole in stats.items():
        parts = own_counted.get(key)
        whole.sums = merge(whole.shape, parts).sums.copy() if parts else np.zeros(whole.sums.shape)
    collective.reduce_in_place([whole.sums for whole in stats.values()])


def _find_gaps(
    stats: dict[str, Stats],
    replicated: list[_Box],
    own: dict[str, list[Part]],
    own_counted: dict[str, list[Part]],
) -> None:
    """Each rank holds its own replicas against the rows of the one that counts."""
    rows = {box: np.zeros((3, box[2][0])) for box in replicated}
    for key, part in _each(own_counted):
        if (box := (key, part.offset, part.shape)) in rows:
            rows[box][:] = _row_sums(part)
    collective.reduce_in_place(list(rows.values()))
    numbers, gaps = {box: number for number, box in enumerate(rows)}, np.zeros(len(rows))
    for key, part in _each(own):
        if (box := (key, part.offset, part.shape)) in rows:
            pair = [Part(part.rank, (0,), part.shape[:1], sums) for sums in (rows[box], _row_sums(part))]
            gaps[numbers[box]] = max(gaps[numbers[box]], merge(part.shape[:1], pair).replica_gap)
    collective.reduce_in_place([gaps], largest=True)
    for whole in stats.values():
        whole.replica_gap = 0.0
    for (key, _, _), gap in zip(rows, gaps, strict=True):
        if stats[key].finite:
            stats[key].replica_gap = math.hypot(stats[key].replica_gap, gap)
