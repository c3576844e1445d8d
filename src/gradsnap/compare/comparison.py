"""Judge a candidate phase by phase: its weights, then each step's gradients and updates."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradsnap.compare.budgets import Budget
from gradsnap.compare.full import FullMeasurer, counted_pieces
from gradsnap.compare.measure import Measurement, Measurer, measure
from gradsnap.compare.results import Check, TensorResult
from gradsnap.compare.rules import Rule
from gradsnap.compare.statistics import ERROR, GOLDEN
from gradsnap.compare.verdict import judge, pooled_scale_error, structural_result
from gradsnap.golden.keys import BACKWARD_KINDS, DIAGNOSTIC_KINDS, OPTIMIZER_KINDS, key_of, parse_key
from gradsnap.golden.reader import Reader
from gradsnap.run.precision import ROUNDOFF, precision_named
from gradsnap.snapshot.pieces import Snapshot, assemble

_HEAT_MAPS = 3


class Phase(NamedTuple):
    step: int
    measurement: Measurement
    results: dict[str, TensorResult]


class Comparison:
    """The `add_` methods are collective, and leave the same findings on every rank."""

    def __init__(
        self, reader: Reader, rule: Rule, dtype: str, device: str | None, keep: bool = False
    ) -> None:
        self.reader, self.rule, self.device = reader, rule, device
        self.measurer: Measurer = FullMeasurer(reader)
        self.precision = precision_named(dtype)
        self.budget = Budget(reader, self.precision, device) if rule.elementwise is None else None
        self.kept: dict[str, Tensor] | None = {} if keep else None  # whole tensors, on rank 0
        self.tensors: list[TensorResult] = []
        self.checks: list[Check] = []  # on a step's gradients together
        self.first_failure: Phase | None = None
        self.detectable_scale_error: float | None = None

    def add_weights(self, snapshot: Snapshot) -> None:
        """Weights are listed only when they are not the golden's, to within one rounding."""
        measurement = measure(snapshot, self.measurer)
        # Master weights are sometimes a copy of the rounded ones. fp16 also loses very small values.
        rounding = 1.001 * (0.0 if self.precision.compute == "float32" else ROUNDOFF[self.precision.noise])
        underflow = 2.0**-24 if self.precision.compute == "float16" else 0.0
        for key in self.reader.manifest.keys("weight"):
            result = structural_result(key, measurement)
            if result is None:
                stats = measurement.stats[key]
                errors, norms = np.sqrt(stats.axes[0][[ERROR, GOLDEN]])
                slack = errors - rounding * norms - underflow * math.sqrt(math.prod(stats.shape[1:]))
                row = int(slack.argmax())
                if slack[row] > 0:
                    check = Check("weight", float(errors[row] / (norms[row] or 1.0)), rounding, f"row {row}")
                    result = TensorResult(key, "fail", [check])
            if result is not None and result.status == "fail":
                self.tensors.append(result)

    def add_backward(self, snapshot: Snapshot, step: int) -> None:
        self._add(snapshot, step, BACKWARD_KINDS)

    def add_update(self, snapshot: Snapshot, step: int) -> None:
        self._add(snapshot, step, OPTIMIZER_KINDS)

    def judge(self, measurement: Measurement, step: int, kinds: tuple[str, ...]) -> Phase:
        """Take in one phase that has been measured. Not collective."""
        manifest = self.reader.manifest
        unknown = (key for key in measurement.problems if key not in manifest.tensors)
        extra = [key for key in unknown if parse_key(key).kind not in DIAGNOSTIC_KINDS]
        results = {
            key: structural_result(key, measurement)
            or judge(key, measurement.stats[key], manifest.tensors[key], self.budget, self.rule)
            for key in [*manifest.keys(*kinds, step=step), *extra]
        }
        pooled = self._pooled_check(measurement, results, step) if "grad" in kinds else None
        self.tensors += results.values()
        self.checks += [pooled] if pooled else []
        phase = Phase(step, measurement, results)
        if any(result.status == "fail" for result in results.values()) or (pooled and not pooled.passed):
            self.first_failure = self.first_failure or phase
        return phase

    def _add(self, snapshot: Snapshot, step: int, kinds: tuple[str, ...]) -> None:
        phase = self.judge(measure(snapshot, self.measurer, self.rule.elementwise), step, kinds)
        _, measurement, results = phase
        if self.first_failure is phase:
            failing = [result for result in results.values() if result.status == "fail"]
            measured = [r for r in failing if structural_result(r.name, measurement) is None]
            shaped = [r for r in measured if math.prod(measurement.stats[r.name].shape) > 1]
            for result in sorted(shaped, key=lambda result: -result.usage)[:_HEAT_MAPS]:
                result.heat_map = self.measurer.heat_map(
                    snapshot, result.name, measurement.stats[result.name]
                )
        if self.kept is not None:
            for key in (key for key in results if key in measurement.stats):
                whole = assemble(counted_pieces(snapshot, key, measurement.stats[key]))
                if whole is not None:
                    self.kept[key] = whole.to("cpu", copy=True)

    def _pooled_check(
        self, measurement: Measurement, results: dict[str, TensorResult], step: int
    ) -> Check | None:
        judged = [key for key, result in results.items() if result.checks and result.checks[0].name == "norm"]
        # An overridden tensor is known to be off, and must not pull the others with it.
        keys = [key for key in judged if parse_key(key).kind == "grad" and self.rule.factor(key) == 1]
        if self.budget is None or not keys:
            return None
        error = pooled_scale_error([measurement.stats[key] for key in keys])
        limit = self.budget.pooled_scale_limit(step, keys)
        if step == 1:
            # What this run would have shown, in the direction that its own noise hides best.
            seen = [(abs(error), limit)]
            seen += [(c.value, c.limit) for key in keys for c in results[key].checks if c.name == "scale"]
            self.detectable_scale_error = _round_up(min(value + limit for value, limit in seen))
        return Check(key_of("pooled_scale", step=step), abs(error), limit, f"fitted × {1 + error:.6g}")

    def verdict(self) -> tuple[str, str | None]:
        """With a reason, where it is not the one that the tensors alone give."""
        statuses = {tensor.status for tensor in self.tensors}
        if "fail" in statuses or not all(check.passed for check in self.checks):
            return "fail", None
        if self.rule.strict and statuses - {"pass"}:
            return "fail", "strict: every tensor must be given, and none may be weak"
        if "pass" not in statuses:
            reason = "Every tensor is weak or not given, so nothing was checked. Use a higher precision."
            return "error", reason
        return "pass", None


def _round_up(value: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1) if value else 1.0
    return float(f"{math.ceil(value / unit) * unit:.2g}")
