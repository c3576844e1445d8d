"""The scalars beside a batch, such as its number of targets, which must follow the samples that are fed.

Each is made to count in those what it was seen to count in the command's own. So a wrong count stays wrong.
"""

import itertools
import math
from collections.abc import Iterable

from gradsnap.sources.command.feeding.batches import Leaves, Outline, counts_of

Turn = tuple[tuple[int, ...], int]  # the ranks that take a batch, and its number among theirs
Counts = dict[Turn, dict[str, int]]
_SCOPES = ("batch", "replica", "all replicas", "mean of replicas")


class Counting:
    def __init__(self, own: list[dict[Turn, Outline]], over_steps: bool) -> None:
        """With `over_steps`, each item of `own` is a step's batches, and a scalar may count them all."""
        every = [batch for batches in own for batch in batches.values()]
        self._formulas: dict[str, tuple[str, str]] = {}  # by a scalar's path, its scope and what it counts
        self.unknown: list[str] = []  # those that vary in some other way
        for path in dict.fromkeys(path for batch in every for path in batch.numbers):
            if len({batch.numbers.get(path) for batch in every}) == 1 and len(every) > 1:
                continue
            formulas = itertools.product(_SCOPES if over_steps else _SCOPES[:1], every[0].counts)
            if found := next((f for f in formulas if all(_fits(batches, path, *f) for batches in own)), None):
                self._formulas[path] = found
            else:
                self.unknown.append(path)

    def numbers(self, fed: Iterable[tuple[Turn, Leaves]]) -> dict[Turn, dict[str, float]]:
        counts = {turn: counts_of(batch) if self._formulas else {} for turn, batch in fed}
        return {
            turn: {path: _count(counts, turn, *f) for path, f in self._formulas.items()} for turn in counts
        }


def _fits(batches: dict[Turn, Outline], path: str, scope: str, name: str) -> bool:
    counts = {turn: batch.counts for turn, batch in batches.items()}
    return all(
        math.isclose(batch.numbers.get(path, math.nan), _count(counts, turn, scope, name), rel_tol=1e-6)
        for turn, batch in batches.items()
    )


def _count(counts: Counts, turn: Turn, scope: str, name: str) -> float:
    if scope == "batch":
        return counts[turn].get(name, math.nan)
    total = sum(
        own.get(name, math.nan) for at, own in counts.items() if scope != "replica" or at[0] == turn[0]
    )
    return total / len({ranks for ranks, _ in counts}) if scope == "mean of replicas" else total
