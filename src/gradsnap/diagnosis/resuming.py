"""Name what a checkpoint lost, from summaries of the training state before saving and after loading.

A summary is plain and small, and does not depend on the layout: each tensor counts by two sums.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsnap.diagnosis.cause import Cause
from gradsnap.golden.keys import key_of
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.results import Check, TensorResult

# A checkpoint copies bits. This is room for float64 sums that are taken in another order.
_SAME = 1e-9
_ONE_ROUNDING = 2.0**-7


class Mark(NamedTuple):
    """One box of a tensor."""

    box: tuple[tuple[int, ...], tuple[int, ...]]  # its offset and shape in the golden's tensor
    squares: float
    mixture: float  # the sum of its values, each weighted by its place in the golden's tensor
    fits: frozenset[str]  # which of bf16 and fp16 hold every value exactly


Marks = dict[str, list[Mark]]


@dataclass
class State:
    """What one rank holds between two steps. None and empty say that nothing of the kind was seen."""

    weights: Marks = field(default_factory=dict)  # the master copies, by the golden's names
    moments: Marks = field(default_factory=dict)  # by the optimizer's name for each, a slash and the weight's
    moments_hidden: bool = False  # the optimizer also has some that could not be placed
    buffers: Marks = field(default_factory=dict)
    fp8_scaling: Marks = field(default_factory=dict)
    untied: set[str] = field(default_factory=set)  # weights that are held in several parameters
    step_counts: set[float] = field(default_factory=set)  # the optimizer's
    settings: dict[str, set[str]] = field(default_factory=dict)  # of its groups, such as weight_decay
    learning_rates: set[float] = field(default_factory=set)  # for the next step
    schedule_place: int | None = None  # how often the schedule has advanced
    loss_scale: float | None = None
    next_batch: int | None = None  # which of the golden's batches comes next


class _Whole(NamedTuple):
    norm: float
    mixture: float
    spread: float  # between replicas
    fits: frozenset[str]


def what_was_lost(saved: Sequence[State], loaded: Sequence[State]) -> list[Cause]:
    """Each argument has one state for each rank. The causes come in the order in which they would show."""
    return [
        *_weights(saved, loaded),
        *_ties(saved, loaded),
        *_number(saved, loaded, "next_batch", "data", "the place in the data was lost: the next batch is"),
        *_tensors(saved, loaded, "fp8_scaling", "the FP8 scaling state was lost"),
        *_tensors(saved, loaded, "buffers", "buffers were lost"),
        *_moments(saved, loaded),
        *_step_count(saved, loaded),
        *_schedule(saved, loaded),
        *_settings(saved, loaded),
        *_number(saved, loaded, "loss_scale", "loss_scale", "the loss scale was lost: it is"),
    ]


def lost_weights(saved: Sequence[State], loaded: Sequence[State], step: int) -> list[TensorResult]:
    """A failure for each weight that did not come back for `step`.

    Weights are what training is for, so they are a result. And later steps need not show their loss: master
    weights that were rounded give the same forward pass.
    """
    return _failures("weight", _join(saved, "weights"), _join(loaded, "weights"), step)


def lost_state(saved: Sequence[State], loaded: Sequence[State], step: int) -> list[TensorResult]:
    """The same for moments and FP8 scales, of a checkpoint that is meant to keep them exactly.

    FP8's budget is too wide for the next steps to show that the scales were lost.
    """
    return [
        *_failures("moment", *_both_moments(saved, loaded), step),
        *_failures("fp8_scaling", _join(saved, "fp8_scaling"), _join(loaded, "fp8_scaling"), step),
    ]


def _failures(
    kind: str, saved: dict[str, _Whole], loaded: dict[str, _Whole], step: int
) -> list[TensorResult]:
    where = "after loading, against what was saved"
    return [
        TensorResult(key_of(kind, name, step), "fail", [Check("checkpoint", gap, _SAME, where)])
        for name, gap in _gaps(saved, loaded).items()
    ]


def _join(ranks: Iterable[State], kind: str) -> dict[str, _Whole]:
    boxes: dict[str, dict[object, list[Mark]]] = {}
    for rank in ranks:
        for name, marks in getattr(rank, kind).items():
            for mark in marks:
                boxes.setdefault(name, {}).setdefault(mark.box, []).append(mark)
    return {
        name: _Whole(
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


def _gaps(saved: dict[str, _Whole], loaded: dict[str, _Whole]) -> dict[str, float]:
    """The tensors that differ, each with roughly its relative error. One that is absent counts as zeros."""
    found = {}
    for name, before in saved.items():
        after = loaded.get(name, _Whole(0.0, 0.0, 0.0, frozenset()))
        gap = max(abs(after.mixture - before.mixture), abs(after.norm - before.norm), after.spread)
        # Where replicas differed already, any one of them may have been saved.
        if math.isfinite(before.norm) and not gap <= before.spread + _SAME * before.norm:
            found[name] = gap / (before.norm or 1.0) if math.isfinite(gap) else math.inf
    return found


def _weights(saved: Sequence[State], loaded: Sequence[State]) -> Iterator[Cause]:
    before, after = _join(saved, "weights"), _join(loaded, "weights")
    if not (lost := list(_gaps(before, after))):
        return
    counted = f"{len(lost)} of {len(before)} ({first_few(lost)})"
    if dtype := _rounded_to(lost, before, after):
        yield Cause(
            "master_weights",
            f"the fp32 master weights were lost: {counted} came back rounded to {dtype}, as when they are "
            f"rebuilt from the {dtype} weights. Save and load the master copies",
        )
    else:
        yield Cause("weights", f"weights were lost: {counted} are not the saved ones{_where(lost, after)}")


def _rounded_to(names: list[str], before: dict[str, _Whole], after: dict[str, _Whole]) -> str | None:
    def rounded(name: str, dtype: str) -> bool:
        old, new = before[name], after.get(name)
        if new is None or dtype not in new.fits - old.fits:
            return False
        return abs(new.norm - old.norm) <= _ONE_ROUNDING * old.norm and (
            abs(new.mixture - old.mixture) <= 4 * _ONE_ROUNDING * old.norm
        )

    return next((dtype for dtype in ("bf16", "fp16") if all(rounded(n, dtype) for n in names)), None)


def _where(names: list[str], after: dict[str, _Whole]) -> str:
    split = any(after[name].spread > _SAME * after[name].norm for name in names if name in after)
    return ", and copies of them now disagree" * split


def _ties(saved: Sequence[State], loaded: Sequence[State]) -> Iterator[Cause]:
    before, after = (set().union(*(rank.untied for rank in ranks)) for ranks in (saved, loaded))
    if names := sorted(after - before):
        yield Cause(
            "tied_weights",
            f"a tie was lost: {first_few(names)} came back as several parameters, and each gets only its own "
            "part of the gradient. Tie them again after loading, before the optimizer is made",
        )


def _tensors(saved: Sequence[State], loaded: Sequence[State], kind: str, text: str) -> Iterator[Cause]:
    if lost := list(_gaps(_join(saved, kind), _join(loaded, kind))):
        yield Cause(kind, f"{text}: other values than the saved ones in {first_few(lost)}")


def _both_moments(
    saved: Sequence[State], loaded: Sequence[State]
) -> tuple[dict[str, _Whole], dict[str, _Whole]]:
    before, after = _join(saved, "moments"), _join(loaded, "moments")
    if any(rank.moments_hidden for rank in loaded):
        before = {name: whole for name, whole in before.items() if name in after}
    return before, after


def _moments(saved: Sequence[State], loaded: Sequence[State]) -> Iterator[Cause]:
    before, after = _both_moments(saved, loaded)
    if not (lost := list(_gaps(before, after))):
        return
    if not any(after[name].norm for name in lost if name in after):
        how = "are zero or absent after loading"
    elif dtype := _rounded_to(lost, before, after):
        how = f"came back rounded to {dtype}"
    else:
        how = "are not the saved ones"
    counted = f"{len(lost)} of {len(before)} ({first_few(lost)})"
    yield Cause("moments", f"the optimizer's moments were lost: {counted} {how}{_where(lost, after)}")


def _union(ranks: Sequence[State], name: str) -> set[float]:
    return {value for rank in ranks for value in getattr(rank, name)}


def _listed(values: Iterable[float]) -> str:
    return " and ".join(f"{value:.6g}" for value in sorted(values))


def _step_count(saved: Sequence[State], loaded: Sequence[State]) -> Iterator[Cause]:
    # An optimizer with no state yet is about to count from 0.
    before, after = _union(saved, "step_counts"), _union(loaded, "step_counts") or {0.0}
    if before and before != after:
        text = f"the optimizer's step count was lost: it is {_listed(after)}, and was {_listed(before)}"
        yield Cause("step_count", f"{text} when saved")


def _schedule(saved: Sequence[State], loaded: Sequence[State]) -> Iterator[Cause]:
    before, after = _union(saved, "learning_rates"), _union(loaded, "learning_rates")
    text = "the schedule's place was lost: its count of steps is"
    causes = list(_number(saved, loaded, "schedule_place", "schedule", text))
    if before and after and _listed(before) != _listed(after):
        rates = f"the next learning rate is {_listed(after)}, and was {_listed(before)}"
        known = (
            causes[0].evidence + "; " if causes else "the learning rate or the schedule's place was lost: "
        )
        causes = [Cause("schedule", known + rates)]
    yield from causes


def _settings(saved: Sequence[State], loaded: Sequence[State]) -> Iterator[Cause]:
    def values(ranks: Sequence[State], name: str) -> str:
        return " and ".join(sorted({value for rank in ranks for value in rank.settings.get(name, ())}))

    for name in dict.fromkeys(name for rank in saved for name in rank.settings):
        before, after = values(saved, name), values(loaded, name)
        if after and after != before:
            text = f"the optimizer's settings were lost: its groups' {name} is {after}, and was {before}"
            yield Cause("optimizer", f"{text} when saved")


def _number(
    saved: Sequence[State], loaded: Sequence[State], name: str, cause: str, text: str
) -> Iterator[Cause]:
    before, after = ({getattr(rank, name) for rank in ranks} - {None} for ranks in (saved, loaded))
    if before and after and before != after:
        yield Cause(cause, f"{text} {_listed(after)}, and was {_listed(before)} when saved")
