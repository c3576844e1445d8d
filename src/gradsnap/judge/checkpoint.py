"""Hold the state that a run loaded against the state that was saved.

Each is a summary that does not depend on the layout: a tensor counts by two sums.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradsnap.golden.keys import key_of
from gradsnap.judge.results import Check, TensorResult
from gradsnap.observe.records import Mark, State

# A checkpoint copies bits. This is room for float64 sums that are taken in another order.
SAME_STATE = 1e-9


class Summary(NamedTuple):
    norm: float
    mixture: float
    spread: float  # between replicas
    fits: frozenset[str]


def lost_tensors(saved: Sequence[State], loaded: Sequence[State], step: int) -> list[TensorResult]:
    """A failure for each weight, moment and FP8 scale that did not come back for `step`.

    Later steps need not show their loss: master weights that were rounded give the same forward pass, and FP8's
    tolerance is too wide for its scales.
    """
    return [
        *lost_weights(saved, loaded, step),
        *_failures("moment", *both_moments(saved, loaded), step),
        *_failures("fp8_scaling", join_ranks(saved, "fp8_scaling"), join_ranks(loaded, "fp8_scaling"), step),
    ]


def lost_weights(saved: Sequence[State], loaded: Sequence[State], step: int) -> list[TensorResult]:
    return _failures("weight", join_ranks(saved, "weights"), join_ranks(loaded, "weights"), step)


def _failures(
    kind: str, saved: dict[str, Summary], loaded: dict[str, Summary], step: int
) -> list[TensorResult]:
    where = "after loading, against what was saved"
    return [
        TensorResult(key_of(kind, name, step), "fail", [Check("checkpoint", gap, SAME_STATE, where)])
        for name, gap in gaps_between(saved, loaded).items()
    ]


def join_ranks(ranks: Iterable[State], kind: str) -> dict[str, Summary]:
    boxes: dict[str, dict[object, list[Mark]]] = {}
    for rank in ranks:
        for name, marks in getattr(rank, kind).items():
            for mark in marks:
                boxes.setdefault(name, {}).setdefault(mark.box, []).append(mark)
    return {
        name: Summary(
            math.sqrt(sum(copies[0].squares for copies in held.values())),
            sum(copies[0].mixture for copies in held.values()),
            sum(_spread(copies) for copies in held.values()),
            frozenset.intersection(*(mark.fits for copies in held.values() for mark in copies)),
        )
        for name, held in boxes.items()
    }


def _spread(copies: list[Mark]) -> float:
    first = copies[0]
    gaps = [abs(m.mixture - first.mixture) + abs(m.squares**0.5 - first.squares**0.5) for m in copies]
    return max(gaps) if all(map(math.isfinite, gaps)) else math.inf


def gaps_between(saved: dict[str, Summary], loaded: dict[str, Summary]) -> dict[str, float]:
    """The tensors that differ, each with roughly its relative error. One that is absent counts as zeros."""
    found = {}
    for name, before in saved.items():
        after = loaded.get(name, Summary(0.0, 0.0, 0.0, frozenset()))
        gap = max(abs(after.mixture - before.mixture), abs(after.norm - before.norm), after.spread)
        # Where replicas differed already, any one of them may have been saved.
        if math.isfinite(before.norm) and not gap <= before.spread + SAME_STATE * before.norm:
            found[name] = gap / (before.norm or 1.0) if math.isfinite(gap) else math.inf
    return found


def both_moments(
    saved: Sequence[State], loaded: Sequence[State]
) -> tuple[dict[str, Summary], dict[str, Summary]]:
    before, after = join_ranks(saved, "moments"), join_ranks(loaded, "moments")
    if any(rank.moments_hidden for rank in loaded):
        before = {name: whole for name, whole in before.items() if name in after}
    return before, after
