"""From a snapshot to statistics: each rank sums over what it holds, and only the sums cross ranks."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from gradsnap.compare.statistics import Part, Stats, merge
from gradsnap.launch import collective
from gradsnap.snapshot.pieces import Problem, Snapshot

Tolerances = tuple[float, float] | None  # rtol and atol, where elements are judged one by one


class Measurer(Protocol):
    """Holds a snapshot against a golden in whatever form that is stored."""

    def parts(self, snapshot: Snapshot, elementwise: Tolerances) -> dict[str, list[Part]]:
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


def measure(snapshot: Snapshot, measurer: Measurer, elementwise: Tolerances = None) -> Measurement:
    """Collective, and the same on every rank."""
    parts = collective.fail_together(lambda: measurer.parts(snapshot, elementwise))
    return combine(collective.gather(RankSums(parts, snapshot.problems, snapshot.not_given)), measurer)


def combine(ranks: Iterable[RankSums], measurer: Measurer) -> Measurement:
    measurement, found = Measurement(), dict[str, list[Part]]()
    for held, problems, not_given in ranks:
        measurement.problems = problems | measurement.problems
        measurement.not_given |= not_given
        for key, some in held.items():
            found.setdefault(key, []).extend(some)
    measurement.stats = {key: merge(measurer.shape(key), some) for key, some in found.items()}
    return measurement
