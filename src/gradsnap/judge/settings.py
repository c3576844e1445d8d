"""Hold what a script sets against what its reference set, where a few steps' results would not show it.

Under a warm-up the first updates drown in the weights' rounding, Adam hides clipping, and dropout is off.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

from gradsnap.golden.keys import OUTSIDE, key_of
from gradsnap.golden.manifest import Manifest, SettingsEntry
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.results import Check, TensorResult
from gradsnap.observe.records import CALLED, CALLED_IN_EVAL, REPLAYED, StepRecord

_SAME = 1e-6  # a setting may be held in an fp32 tensor
_SAME_CURVE = 0.02  # of the peak. Another layout may round an epoch's length the other way
Rates = dict[str, list[float]]  # of dropout in one step, by place


def describe_settings(steps: list[list[StepRecord]]) -> SettingsEntry:
    """From each step's records."""
    records, optimizer = [rank for ranks in steps for rank in ranks], dict[str, dict[str, list[str]]]()
    for rank in steps[-1]:
        for setting, values in rank.settings.items():
            for value, names in values.items():
                known = optimizer.setdefault(setting, {})
                known[repr(value)] = sorted(names.union(known.get(repr(value), [])))
    limits = sorted({limit for rank in records for limit in rank.clipping_limits if 0 < limit < math.inf})
    unseen = not limits and any(rank.may_clip_unseen for rank in records)
    acted = any(rank.clipping_acted for rank in records)
    dropout = list(map(_dropout_rates, steps))
    return SettingsEntry(optimizer, None if unseen else limits, acted, dropout, later_rates(steps[-1]))


def later_rates(ranks: list[StepRecord]) -> dict[str, float]:
    steps = (step for step in ranks[0].schedule if all(step in rank.schedule for rank in ranks))
    rates = {str(step): float(f"{max(rank.schedule[step] for rank in ranks):.6g}") for step in steps}
    return {step: rate for step, rate in rates.items() if math.isfinite(rate)}


def _dropout_rates(ranks: list[StepRecord]) -> dict[str, list[float]]:
    places = dict.fromkeys(place for rank in ranks for place in rank.dropout_rates)
    return {
        place: sorted({r for rank in ranks for r in rank.dropout_rates.get(place, ())}) for place in places
    }


def judge_settings(manifest: Manifest, records: dict[int, list[StepRecord]]) -> list[TensorResult]:
    """A failure for each that differs. Its check is named after its cause."""
    assert manifest.command is not None and manifest.command.settings is not None
    golden, own = manifest.command.settings, describe_settings(list(records.values()))
    found = [("optimizer", "clipping", max(records), text) for text in _clipping(own, golden)]
    if max(records) == manifest.steps:
        found += [
            ("optimizer", name, manifest.steps, text) for name, text in _optimizer(own, golden, manifest)
        ]
        found += [("schedule", "schedule", manifest.steps, text) for text in _schedule(own, golden)]
    for step, rates in zip(records, own.dropout, strict=True):
        if texts := list(_dropout(rates, golden.dropout[step - 1])):
            found.append(("dropout", "dropout", step, texts[0]))
            break
    for step, ranks in records.items():
        if stale := sorted(set().union(*(rank.stale_weights for rank in ranks))):
            text = f"the optimizer has moved the master copies of {first_few(stale)}, and the model's stand still"
            found.append(("stale_state", "weights_in_use", step, text))
            break
    return [
        TensorResult(key_of("setting", name, step), "fail", [Check(cause, 1, 0, text)])
        for cause, name, step, text in found
    ]


def judge_scales(records: dict[int, list[StepRecord]]) -> list[TensorResult]:
    """These need no golden, so every way in has them judged."""
    for step, ranks in records.items():
        if stale := sorted(set().union(*(rank.stale_scales for rank in ranks))):
            text = f"FP8 scales do not follow their history, so small values are lost: {first_few(stale)}"
            return [
                TensorResult(
                    key_of("setting", "fp8_scales", step), "fail", [Check("fp8_scaling", 1, 0, text)]
                )
            ]
    return []


def _differ(own: Iterable[float], golden: Iterable[float]) -> bool:
    return not (
        all(_is_among(value, golden) for value in own) and all(_is_among(value, own) for value in golden)
    )


def _is_among(value: float, others: Iterable[float]) -> bool:
    return any(math.isclose(value, other, rel_tol=_SAME) for other in others)


def _both(own: Iterable[float], golden: Iterable[float]) -> str:
    mine, theirs = (" and ".join(f"{value:.6g}" for value in sorted(values)) for values in (own, golden))
    return f"{mine}, and the golden's is {theirs}"


def _optimizer(own: SettingsEntry, golden: SettingsEntry, manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Only settings that both optimizers have. Parameter by parameter, where both can name them."""
    trained = [name for name, entry in manifest.parameters.items() if entry.gradient == "recorded"]
    for setting in (setting for setting in golden.optimizer if setting in own.optimizer):
        sides = own.optimizer[setting], golden.optimizer[setting]
        mine, theirs = (
            {name: float(value) for value, names in side.items() for name in names} for side in sides
        )
        if mine and theirs:
            wrong = [n for n in trained if n in mine and n in theirs and _differ([mine[n]], [theirs[n]])]
            if wrong:
                yield (
                    setting,
                    f"{setting} for {first_few(wrong)} is {_both([mine[wrong[0]]], [theirs[wrong[0]]])}",
                )
        else:
            values = [list(map(float, side)) for side in sides]
            if _differ(*values):
                yield setting, f"{setting} is {_both(*values)}"


def _schedule(own: SettingsEntry, golden: SettingsEntry) -> Iterator[str]:
    """Only until the golden's has come down, for past the end of training a curve means nothing."""
    curve, has_fallen = list(golden.schedule.items()), False
    for (step, rate), (_, following) in itertools.pairwise(curve):
        if rate <= 0 or (has_fallen and following > rate):
            return
        has_fallen |= following < rate
        peak = max(earlier for at, earlier in curve if int(at) <= int(step))
        if abs(own.schedule.get(step, rate) - rate) > _SAME_CURVE * peak:
            rates = _both([own.schedule[step]], [rate])
            yield f"the schedule differs later: at step {step} its learning rate is {rates}"
            return


def _clipping(own: SettingsEntry, golden: SettingsEntry) -> Iterator[str]:
    if own.clipping is None or golden.clipping is None:
        return
    if own.clipping and golden.clipping:
        if _differ(own.clipping, golden.clipping):
            yield f"the gradients are clipped to {_both(own.clipping, golden.clipping)}"
    elif golden.clipping_acted:
        yield f"the gradients are not clipped, and the reference clips them to {golden.clipping[0]:g}"
    elif own.clipping_acted:
        yield f"the gradients are clipped to {own.clipping[0]:g}, and the reference's are not"


def _dropout(own: Rates, golden: Rates) -> Iterator[str]:
    """Kernels keep their rates in different places. So a rate in a place that only one has may stand anywhere."""
    for place in (
        place for place in golden if place in own and place not in (CALLED, CALLED_IN_EVAL, REPLAYED)
    ):
        if _differ(own[place], golden[place]):
            why = ". A module in eval mode has the rate 0" if 0 in (*own[place], *golden[place]) else ""
            yield f"the dropout rate at {place} is {_both(own[place], golden[place])}{why}"
    added, lost = _rates_only_in(own, golden), _rates_only_in(golden, own)
    if lost.intersection(own.get(CALLED_IN_EVAL, ())):
        yield "dropout is called in eval mode, and the reference's in training mode"
    if added.intersection(golden.get(CALLED_IN_EVAL, ())):
        yield "dropout is called in training mode, and the reference's in eval mode"
    if added and lost:
        yield f"it has dropout with the rate {_both(added, lost)}"
    if added:
        yield f"it has dropout with the rate {min(added):.6g}, and the reference has none with that rate"
    if lost:
        yield f"it has no dropout with the rate {min(lost):.6g}, which the reference has"
    # A rate that only one side compiled may have been a warm-up's, as in Megatron.
    added, lost = _unknown_to(golden, own.get(REPLAYED, ())), _unknown_to(own, golden.get(REPLAYED, ()))
    if added and lost:
        yield f"its compiled or captured code has dropout with the rate {_both(added, lost)}"


def _rates_only_in(one: Rates, other: Rates) -> set[float]:
    """Less those that the step may not use: of modules outside the model, and of compiled or captured code."""
    used = (
        place for place in one if place not in (CALLED_IN_EVAL, REPLAYED) and not place.startswith(OUTSIDE)
    )
    return _unknown_to(other, [rate for place in used for rate in one[place]])


def _unknown_to(side: Rates, rates: Iterable[float]) -> set[float]:
    known = [rate for place in side if place != CALLED_IN_EVAL for rate in side[place]]
    return {rate for rate in rates if rate and not _is_among(rate, known)}
