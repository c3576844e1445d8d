"""Judge a script's starting values, which the golden's then replace.

Those that do not depend on the seed must be the golden's. Those that do must look like the golden's draw.
"""

import math

import numpy as np

from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.manifest import Draw, Manifest, StartEntry
from gradsnap.golden.reader import Reader
from gradsnap.golden.summary import plural
from gradsnap.judge.results import Check, TensorResult
from gradsnap.observe.measure.ranks import Measurement
from gradsnap.observe.records import Moments, StartRecord
from gradsnap.precision import PRECISIONS, ROUNDOFF

# Two correct draws lie this many standard errors apart less than once in a billion times.
_STANDARD_ERRORS = 7.0
_FEWEST_TO_JUDGE = 64  # elements. Of fewer, only the spread is judged, and roughly
_FEWEST_TO_REPEAT = 16
_FEWEST_FOR_SIZE = 4
_COMPUTED = 2.0**-16  # how far a weight that a formula gives may differ on another device
_SAME_DISTANCE = 1e-5  # of two ranks' copies of a buffer from the golden's, if the copies are equal
Boxes = dict[str, list[Moments]]  # by weight, with one of each box's replicas


def judge_start(
    reader: Reader, weights: Measurement, ranks: list[StartRecord], dtype: str
) -> tuple[list[TensorResult], list[str]]:
    """The failures, and what stays unexercised."""
    split = {key: stats for key, stats in weights.stats.items() if stats.replica_gap > 1e-5 * stats.error}
    where = "between ranks, at the start"
    failures = [
        _failure(key, "replicas", s.replica_gap / (s.norm or 1.0), 0, where) for key, s in split.items()
    ]
    other = other_weights(weights, dtype)
    recorded = reader.manifest.command.start if reader.manifest.command else None
    if recorded and not failures:
        frozen = {name for name, entry in reader.manifest.parameters.items() if entry.gradient == "frozen"}
        failures = _wrong_weights(recorded, weights, other, joined_boxes(ranks), _rounding(dtype), frozen)
        failures += _wrong_buffers(recorded, reader.manifest, ranks, _rounding(dtype))
    entries = reader.manifest.tensors
    if recorded and reader.manifest.sketched:  # its reference's own draws were replaced too
        draws = draws_of(joined_boxes(ranks))
        names = {key: parse_key(key).name for key in other if entries[key].seeded}
        same = {k for k, n in names.items() if (d := recorded.draws.get(n)) and _is_copy(draws[n], d, 0)}
        other = [key for key in other if key not in same]
    if failures:
        return failures, []
    if lacking := [key for key in other if not entries[key].has_values]:
        raise CouldNotRun(
            f"{len(lacking)} starting weights are not the golden's, first {lacking[0]}, and a sketched golden has "
            "none to put in. Give both commands one seed or one checkpoint, or record without --sketch."
        )
    return [], _unexercised(recorded, other, ranks)


def _unexercised(recorded: StartEntry | None, weights: list[str], ranks: list[StartRecord]) -> list[str]:
    """Of the `weights` and the buffers that passed, though they are not the golden's."""
    counts = {"weight": len(weights), "buffer": len(_other_buffers(ranks))}
    what = " and ".join(plural(count, f"starting {kind}") for kind, count in counts.items() if count)
    if not what:
        return []
    if recorded:
        return [
            f"initialisation: {what} came from other draws than the golden's, so at most the mean, spread, zeros and "
            "repeats were judged"
        ]
    return [
        f"initialisation: the golden's values replaced {what} that had others. Record the golden again to have them "
        "judged"
    ]


def _rounding(dtype: str) -> float:
    return 1.001 * ROUNDOFF[PRECISIONS[dtype].noise if dtype != "tf32" else "fp32"]


def other_weights(weights: Measurement, dtype: str) -> list[str]:
    """Those that are not the golden's, to within one rounding."""
    return [key for key, stats in weights.stats.items() if not stats.error <= _rounding(dtype) * stats.norm]


def _failure(key: str, check: str, value: float, limit: float, where: str) -> TensorResult:
    return TensorResult(key, "fail", [Check(check, value, limit, where)])


def _wrong_weights(
    recorded: StartEntry,
    weights: Measurement,
    other: list[str],
    boxes: Boxes,
    rounding: float,
    frozen: set[str],
) -> list[TensorResult]:
    failures, draws = [], draws_of(boxes)
    for key in other:
        name, stats = parse_key(key).name, weights.stats[key]
        if not stats.finite:
            failures.append(_failure(key, "non_finite", 1, 0, "at the start"))
        elif name not in recorded.draws:
            if (error := stats.error / (stats.norm or 1.0)) > (limit := max(rounding, _COMPUTED)):
                failures.append(_failure(key, "start", error, limit, "at the start"))
        elif (golden := recorded.draws[name]) is not None and not stats.uncovered_rows:
            checks = compare_draws(draws[name], golden, boxes[name], rounding)
            twin = recorded.draws.get(draws[name].twin)
            if twin is not None and twin.twin != golden.twin:
                checks.append(Check("repeated", 1, 0, f"it has the values of {draws[name].twin}"))
            original = draws.get(golden.twin) if name in frozen else None
            if original is not None and not _is_copy(draws[name], original, rounding):
                checks.append(Check("repeated", 1, 0, f"only in the golden it is a copy of {golden.twin}"))
            if failed := [check for check in checks if not check.passed]:
                failures.append(TensorResult(key, "fail", failed))
    return failures


def _wrong_buffers(
    recorded: StartEntry, manifest: Manifest, ranks: list[StartRecord], rounding: float
) -> list[TensorResult]:
    failures, ran_early = [], any(rank.ran_early for rank in ranks)
    for name, (own, _) in _other_buffers(ranks).items():
        key = key_of("buffer", name)
        errors = [rank.buffer_errors[name] for rank in ranks if name in rank.buffer_errors]
        if name not in recorded.drawn_buffers:
            failures.append(_failure(key, "start", max(errors), 0, "at the start"))
        elif ran_early and manifest.buffers[name].changes:
            continue  # each rank's samples have moved it, as they do a teacher's running means
        elif not math.isclose(min(errors), max(errors), rel_tol=_SAME_DISTANCE):
            gap = max(errors) - min(errors)
            failures.append(_failure(key, "replicas", gap, 0, "between ranks, at the start"))
        elif (golden := recorded.draws.get(key)) is not None:
            checks = compare_draws(draws_of({key: [own]})[key], golden, [own], rounding)
            if failed := [check for check in checks if not check.passed]:
                failures.append(TensorResult(key, "fail", failed))
    return failures


def _other_buffers(ranks: list[StartRecord]) -> dict[str, tuple[Moments, Moments]]:
    return {name: moments for rank in ranks for name, moments in rank.other_buffers.items()}


def _is_copy(one: Draw, other: Draw, rounding: float) -> bool:
    """They may be sharded and rounded in different ways."""
    return math.isclose(one.variance, other.variance, rel_tol=max(4 * rounding, _COMPUTED))


def joined_boxes(ranks: list[StartRecord]) -> Boxes:
    boxes: dict[str, dict[object, Moments]] = {}
    for rank in ranks:
        for name, held in rank.moments.items():
            boxes.setdefault(name, {}).update({moments.box: moments for moments in held})
    return {name: list(held.values()) for name, held in boxes.items()}


@np.errstate(all="ignore")
def draws_of(boxes: Boxes) -> dict[str, Draw]:
    draws, first_with = {}, dict[object, str]()
    for name, held in boxes.items():
        count, *sums = np.sum([moments.sums for moments in held], axis=0)
        mean, second, third, fourth = np.array(sums) / count
        variance = max(0.0, second - mean**2)
        kurtosis = (
            (fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4) / variance**2 if variance else 0
        )
        signature = tuple(sorted(moments.sums for moments in held)) if _could_repeat(held[0]) else name
        zeros = sum(moments.zeros for moments in held) / count
        twin = first_with.setdefault(signature, name)
        draws[name] = Draw(float(mean), float(variance), float(kurtosis), float(zeros), twin)
    return draws


def _could_repeat(moments: Moments) -> bool:
    """Whether equal sums would be no accident: it has enough values, and they are not all alike."""
    count, total, squares, *_ = moments.sums
    return count >= _FEWEST_TO_REPEAT and squares * count > 1.001 * total**2


def compare_draws(own: Draw, golden: Draw, boxes: list[Moments], rounding: float = 0.0) -> list[Check]:
    """The limits follow from the number of elements. A low precision also draws on a coarse grid."""
    shards = [moments.sums for moments in boxes if _could_repeat(moments)]
    checks = [Check("repeated", len(shards) - len(set(shards)), 0, "shards have the same values")]
    count = sum(moments.sums[0] for moments in boxes)
    if not golden.variance:
        return checks
    if count < _FEWEST_TO_REPEAT:
        return checks + _size_checks(own, golden, count)
    chance, spread = _STANDARD_ERRORS * math.sqrt(2 / count), math.sqrt(max(own.variance, golden.variance))
    ratio, zeros = math.sqrt(own.variance / golden.variance), (own.zeros + golden.zeros) / 2
    limits = {
        "mean": chance + 4 * rounding * (1 + abs(golden.mean) / spread),
        "spread": _spread_limit(count, golden.kurtosis) + 4 * rounding,
        "zeros": chance * math.sqrt(zeros * (1 - zeros)) + 2 * rounding,
    }
    checks.append(
        Check("spread", abs(math.log(ratio or 1e-30)), limits["spread"], f"{ratio:.3g} × the golden's")
    )
    if count < _FEWEST_TO_JUDGE:
        return checks
    return [
        *checks,
        Check(
            "mean",
            abs(own.mean - golden.mean) / spread,
            limits["mean"],
            f"{own.mean:.3g} for {golden.mean:.3g}",
        ),
        Check(
            "zeros", abs(own.zeros - golden.zeros), limits["zeros"], f"{own.zeros:.1%} for {golden.zeros:.1%}"
        ),
    ]


def _size_checks(own: Draw, golden: Draw, count: float) -> list[Check]:
    """The spread about zero, since so few values may be alike by chance. A mask's may even be all zero."""
    if count < _FEWEST_FOR_SIZE or golden.zeros:
        return []
    ratio = math.sqrt((own.variance + own.mean**2) / (golden.variance + golden.mean**2))
    limit = _spread_limit(count, golden.kurtosis)
    return [Check("spread", abs(math.log(ratio or 1e-30)), limit, f"{ratio:.3g} × the golden's")]


def _spread_limit(count: float, kurtosis: float) -> float:
    """For the logarithm of the ratio of two draws' spreads."""
    tails = math.sqrt((max(3.0, kurtosis) - 1) / 2)
    if count >= _FEWEST_TO_JUDGE:
        return tails * _STANDARD_ERRORS / math.sqrt(count)
    # The chance that two normal draws' spreads differ by a factor of e**x is at most cosh(x) ** (1 - count).
    return tails * math.acosh(math.exp(_STANDARD_ERRORS**2 / 2 / (count - 1)))


def describe_draws(reference: list[StartRecord], reseeded: list[StartRecord]) -> StartEntry:
    """From the reference's start, and from one with other random numbers."""
    first, second = joined_boxes(reference), joined_boxes(reseeded)
    for name, (own, stored) in (buffers := _other_buffers(reseeded)).items():
        first[key_of("buffer", name)], second[key_of("buffer", name)] = [stored], [own]
    golden, again, draws = draws_of(first), draws_of(second), dict[str, Draw | None]()
    for name in (name for name in first if first[name] != second.get(name)):
        # Elements that are not drawn one by one stray further than their number suggests.
        checks = compare_draws(again[name], golden[name], second[name]) if name in second else None
        is_typical = checks is not None and all(check.value <= 0.6 * check.limit for check in checks)
        draws[name] = golden[name] if is_typical else None
    return StartEntry(draws, sorted(buffers))
