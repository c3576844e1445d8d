"""Name what a checkpoint lost, from summaries of the training state before saving and after loading."""

from collections.abc import Iterable, Iterator, Sequence

from gradsnap.diagnosis.cause import Cause
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.checkpoint import SAME_STATE, Summary, both_moments, gaps_between, join_ranks
from gradsnap.observe.records import State

_ONE_ROUNDING = 2.0**-7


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


def _weights(saved: Sequence[State], loaded: Sequence[State]) -> Iterator[Cause]:
    before, after = join_ranks(saved, "weights"), join_ranks(loaded, "weights")
    if not (lost := list(gaps_between(before, after))):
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


def _rounded_to(names: list[str], before: dict[str, Summary], after: dict[str, Summary]) -> str | None:
    def rounded(name: str, dtype: str) -> bool:
        old, new = before[name], after.get(name)
        if new is None or dtype not in new.fits - old.fits:
            return False
        return abs(new.norm - old.norm) <= _ONE_ROUNDING * old.norm and (
            abs(new.mixture - old.mixture) <= 4 * _ONE_ROUNDING * old.norm
        )

    return next((dtype for dtype in ("bf16", "fp16") if all(rounded(n, dtype) for n in names)), None)


def _where(names: list[str], after: dict[str, Summary]) -> str:
    split = any(after[name].spread > SAME_STATE * after[name].norm for name in names if name in after)
    return ", and copies of them now disagree" if split else ""


def _ties(saved: Sequence[State], loaded: Sequence[State]) -> Iterator[Cause]:
    before, after = (set().union(*(rank.untied for rank in ranks)) for ranks in (saved, loaded))
    if names := sorted(after - before):
        yield Cause(
            "tied_weights",
            f"a tie was lost: {first_few(names)} came back as several parameters, and each gets only its own "
            "part of the gradient. Tie them again after loading, before the optimizer is made",
        )


def _tensors(saved: Sequence[State], loaded: Sequence[State], kind: str, text: str) -> Iterator[Cause]:
    if lost := list(gaps_between(join_ranks(saved, kind), join_ranks(loaded, kind))):
        yield Cause(kind, f"{text}: other values than the saved ones in {first_few(lost)}")


def _moments(saved: Sequence[State], loaded: Sequence[State]) -> Iterator[Cause]:
    before, after = both_moments(saved, loaded)
    if not (lost := list(gaps_between(before, after))):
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
