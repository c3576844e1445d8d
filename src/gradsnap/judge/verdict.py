"""Hold one tensor's sums against its limits."""

import functools
import math
import statistics

import numpy as np

from gradsnap.golden.keys import GRADIENT_KINDS, parse_key
from gradsnap.golden.manifest import TensorEntry
from gradsnap.judge.results import Check, TensorResult
from gradsnap.judge.rules import Rule
from gradsnap.judge.tolerances import Limits, Tolerances
from gradsnap.launch.collective import name_ranks
from gradsnap.observe.measure.ranks import Measurement
from gradsnap.observe.measure.statistics import ERROR, Floats, Stats, block_span, block_starts


def failed(key: str, check: str, detail: str, count: int = 1) -> TensorResult:
    return TensorResult(key, "fail", [Check(check, count, 0, detail)])


def structural_result(key: str, measurement: Measurement) -> TensorResult | None:
    """The result of a tensor that is not there to be measured, whole and finite."""
    if key in measurement.problems:
        return failed(key, *measurement.problems[key])
    stats = measurement.stats.get(key)
    if stats is None:
        if key in measurement.not_given:
            return TensorResult(key, "not_given")
        return failed(key, "missing", "no rank holds it")
    if stats.uncovered_rows:
        rows = (stats.sketch or stats).shape[0]
        return failed(key, "missing", f"of its {rows} rows, held by no rank", stats.uncovered_rows)
    if not stats.finite:
        bad = np.flatnonzero(~np.isfinite(stats.axes[0][ERROR]))
        if stats.sketch is not None:
            where = _band(stats, 0, int(bad[0]), int(bad[0]))
            return failed(key, "non_finite", f"bands hold NaN or infinity, first {where}", len(bad))
        return failed(key, "non_finite", f"rows hold NaN or infinity, from row {bad[0]}", len(bad))
    return None


def judge_tensor(
    key: str, stats: Stats, entry: TensorEntry, tolerances: Tolerances | None, rule: Rule
) -> TensorResult:
    if tolerances is None:
        return _judge_elementwise(key, stats, entry, rule)
    if not tolerances.judges(key):
        return TensorResult(key, "weak", [Check("non_finite", 0, 0)])
    limits = tolerances.limits(key, stats, rule.factor(key))
    # Relative to the golden's norm, unless that is zero.
    unit = stats.norm or 1.0
    checks = [Check("norm", stats.error / unit, limits.norm / unit)]
    if len(limits.blocks) > 1 and not entry.coarse:
        usage = block_usage(stats, limits)
        worst = int(usage.argmax())
        block_unit = float(stats.block_norms[worst]) or unit
        error = float(stats.block_errors[worst])
        where = stats.describe(*block_span(stats.shape, worst))
        checks.append(Check("block", error / block_unit, float(limits.blocks[worst]) / block_unit, where))
    if stats.norm and math.prod(stats.shape) > 1:
        fitted = f"fitted × {1 + stats.scale_error:.6g}"
        checks.append(Check("scale", abs(stats.scale_error), limits.scale / unit, fitted))
    if not all(check.passed for check in checks):
        if stats.sketch is not None:
            # The tensor is not there to look at, so whichever check is shown says all that is known.
            band = _band(stats, *block_span(stats.shape, int(block_usage(stats, limits).argmax())))
            fitted = f"; fitted × {1 + stats.scale_error:.6g}" if stats.norm else ""
            for check in checks:
                check.where = f"worst in {band}{fitted}"
        return TensorResult(key, "fail", checks)
    return TensorResult(key, "weak" if _is_weak(key, stats, entry, limits) else "pass", checks)


def _band(stats: Stats, axis: int, first: int, last: int) -> str:
    """With the ranks that hold it. All may cross a band, and then those with little of the error are left out."""
    start, end = stats.slices(axis, first, last)
    inside = [part for part in stats.parts if start - part.shape[axis] < part.offset[axis] <= end]
    most = max((part.squared_error for part in inside), default=0.0)
    ranks = sorted({part.rank for part in inside if part.squared_error >= 0.01 * most})
    is_split = stats.replica_gap or any(part.rank for part in stats.parts)
    place = stats.describe(axis, first, last)
    return f"{place}, held by {name_ranks(ranks)}" if is_split else place


def row_sensitivity(stats: Stats, limits: Limits) -> float | None:
    """The error in one row of a sketched tensor that would fail, relative to that row: the median band's."""
    if stats.sketch is None or len(stats.shape) < 2:
        return None
    shares = _row_shares(stats.shape, stats.sketch.bands[0])
    norms = stats.block_norms[: len(shares)] * shares
    caught, nonzero = np.minimum(limits.blocks[: len(shares)], limits.norm), norms > 0
    ratios = (caught[nonzero] / norms[nonzero]).tolist()
    return statistics.median(ratios) if ratios else None


@functools.lru_cache(maxsize=256)
def _row_shares(shape: tuple[int, ...], band: int) -> Floats:
    """For each block of a sketch's rows, the share of its norm that one of the tensor's own rows has."""
    return (np.diff(block_starts(shape)[0], append=shape[0]) * band) ** -0.5


def judge_zero_update(key: str, stats: Stats) -> TensorResult:
    """A weight that must stay where it is has no rounding to allow for."""
    check = Check("zero", stats.error, 0, "the golden's update is exactly zero")
    return TensorResult(key, "pass" if check.passed else "fail", [check])


def zeros_would_pass(
    key: str, stats: Stats, entry: TensorEntry, tolerances: Tolerances | None, rule: Rule
) -> bool:
    if tolerances is None:
        return _zeros_are_close(entry, rule)
    return not tolerances.judges(key) or _zeros_are_within(
        stats, tolerances.limits(key, stats, rule.factor(key))
    )


def block_usage(stats: Stats, limits: Limits) -> Floats:
    errors = stats.block_errors
    return np.divide(errors, limits.blocks, out=np.where(errors > 0, np.inf, 0.0), where=limits.blocks > 0)


def _zeros_are_within(stats: Stats, limits: Limits) -> bool:
    return stats.norm <= min(limits.norm, limits.scale) and bool((stats.block_norms <= limits.blocks).all())


def _zeros_are_close(entry: TensorEntry, rule: Rule) -> bool:
    return (entry.largest or 0.0) * (1 - (rule.rtol or 0.0)) <= (rule.atol or 0.0)


def _zero_proves_nothing(key: str) -> bool:
    """A gradient that was lost, or never reduced, is zero too. Other results are zero by computation."""
    return parse_key(key).kind in GRADIENT_KINDS


def _is_weak(key: str, stats: Stats, entry: TensorEntry, limits: Limits) -> bool:
    """Whether the limits are so wide that zeros would pass too, or the golden rolled by one along an axis."""
    if not stats.norm:
        return _zero_proves_nothing(key)
    return _zeros_are_within(stats, limits) or any(
        error * stats.norm <= limits.norm and abs(scale) * stats.norm <= limits.scale
        for error, scale in entry.rolled or []
    )


def _judge_elementwise(key: str, stats: Stats, entry: TensorEntry, rule: Rule) -> TensorResult:
    outside = sum(part.violations for part in stats.parts)
    largest = max(part.largest_error for part in stats.parts)
    where = f"of {math.prod(stats.shape)} elements; the largest error is {largest:.3g}"
    checks = [Check(rule.name, outside, 0, where)]
    if outside:
        return TensorResult(key, "fail", checks)
    weak = _zeros_are_close(entry, rule) if entry.norm else _zero_proves_nothing(key)
    return TensorResult(key, "weak" if weak else "pass", checks)


def pooled_scale_error(gradients: list[Stats]) -> float:
    squares = sum(stats.norm**2 for stats in gradients)
    return sum(stats.cross for stats in gradients) / squares if squares else 0.0
