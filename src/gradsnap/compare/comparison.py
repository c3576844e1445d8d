"""Judge a candidate phase by phase, and fill in its report."""

import math

import numpy as np
from torch import Tensor

from gradsnap.compare.budgets import Budget
from gradsnap.compare.measure import Measurement, counted_pieces, heat_map, measure
from gradsnap.compare.rules import Rule
from gradsnap.compare.statistics import ERROR, GOLDEN
from gradsnap.compare.verdict import block_usage, judge, pooled_scale_error, structural_result
from gradsnap.diagnosis.causes import diagnose
from gradsnap.diagnosis.evidence import Evidence, RunFacts
from gradsnap.golden.keys import DIAGNOSTIC_KINDS, OPTIMIZER_KINDS, key_of, parse_key
from gradsnap.golden.reader import Reader
from gradsnap.reports.report import Cause, Check, Report, TensorResult
from gradsnap.run.precision import ROUNDOFF, precision_named
from gradsnap.snapshot.pieces import Snapshot, assemble

BACKWARD_KINDS = ("loss", "logits", "grad", "input_grad")
_HEAT_MAPS = 3


class Comparison:
    """Every method but `finish` is collective, and leaves the same report on every rank."""

    def __init__(
        self, reader: Reader, report: Report, rule: Rule, facts: RunFacts, keep: bool = False
    ) -> None:
        self.reader, self.report, self.rule, self.facts = reader, report, rule, facts
        self.precision = precision_named(report.dtype)
        self.budget = Budget(reader, self.precision, report.device) if rule.elementwise is None else None
        self.kept: dict[str, Tensor] | None = {} if keep else None  # whole tensors, on rank 0
        report.rule = rule.name

    def add_weights(self, snapshot: Snapshot) -> None:
        """Weights are reported only when they are not the golden's, to within one rounding."""
        measurement = measure(snapshot, self.reader)
        # Master weights are sometimes a copy of the rounded ones. fp16 also loses very small values.
        rounding = 1.001 * (0.0 if self.precision.compute == "float32" else ROUNDOFF[self.precision.noise])
        underflow = 2.0**-24 if self.precision.compute == "float16" else 0.0
        wrong = []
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
                wrong.append(result)
        self.report.tensors += wrong
        differing = [tensor.name for tensor in wrong if tensor.checks[0].name != "missing"]
        if differing:
            evidence = (
                f"the model's weights are not the golden's ({len(differing)} differ, first {differing[0]}). "
                "Load them with golden.load_weights, and check before the optimizer steps"
            )
            self.report.diagnosis.append(Cause("weights", evidence))

    def add_backward(self, snapshot: Snapshot, step: int) -> None:
        self._add(snapshot, step, BACKWARD_KINDS)

    def add_update(self, snapshot: Snapshot, step: int) -> None:
        self._add(snapshot, step, OPTIMIZER_KINDS)

    def _add(self, snapshot: Snapshot, step: int, kinds: tuple[str, ...]) -> None:
        manifest, report = self.reader.manifest, self.report
        measurement = measure(snapshot, self.reader, self.rule.elementwise)
        extra = [
            key
            for key in measurement.problems
            if key not in manifest.tensors and parse_key(key).kind not in DIAGNOSTIC_KINDS
        ]
        results = {
            key: structural_result(key, measurement)
            or judge(key, measurement.stats[key], manifest.tensors[key], self.budget, self.rule)
            for key in [*manifest.keys(*kinds, step=step), *extra]
        }
        pooled = self._pooled_check(measurement, results, step) if "grad" in kinds else None
        report.tensors += results.values()
        report.checks += [pooled] if pooled else []
        failing = [result for result in results.values() if result.status == "fail"]
        if report.first_step is None and (failing or (pooled and not pooled.passed)):
            report.first_step = step
            evidence = Evidence(
                self.reader, measurement, results, self.budget, step, self.facts, report.device
            )
            causes, report.first_module = diagnose(evidence)
            if not report.diagnosis:  # wrong weights explain everything after them
                report.diagnosis = causes
            self._keep_pictures(snapshot, measurement, failing, step)
        if self.kept is not None:
            for key in (key for key in results if key in measurement.stats):
                whole = assemble(counted_pieces(snapshot, key, measurement.stats[key]))
                if whole is not None:
                    self.kept[key] = whole.to("cpu", copy=True)

    def _pooled_check(
        self, measurement: Measurement, results: dict[str, TensorResult], step: int
    ) -> Check | None:
        keys = [
            key
            for key, result in results.items()
            if parse_key(key).kind == "grad" and result.checks and result.checks[0].name == "norm"
        ]
        # An overridden tensor is known to be off, and must not pull the others with it.
        keys = [key for key in keys if self.rule.factor(key) == 1]
        if self.budget is None or not keys:
            return None
        error = pooled_scale_error([measurement.stats[key] for key in keys])
        limit = self.budget.pooled_scale_limit(step, keys)
        if step == 1:
            # What this run would have shown, in the direction that its own noise hides best.
            seen = [(abs(error), limit)]
            seen += [(c.value, c.limit) for key in keys for c in results[key].checks if c.name == "scale"]
            self.report.detectable_scale_error = _round_up(min(value + limit for value, limit in seen))
        return Check(key_of("pooled_scale", step=step), abs(error), limit, f"fitted × {1 + error:.6g}")

    def _keep_pictures(
        self, snapshot: Snapshot, measurement: Measurement, failing: list[TensorResult], step: int
    ) -> None:
        measured = [r for r in failing if structural_result(r.name, measurement) is None]
        shaped = [r for r in measured if math.prod(measurement.stats[r.name].shape) > 1]
        for result in sorted(shaped, key=lambda result: -result.usage)[:_HEAT_MAPS]:
            result.heat_map = heat_map(snapshot, self.reader, result.name, measurement.stats[result.name])
        key = key_of("logits", step=step)
        if self.budget and self.reader.manifest.is_language_model and not structural_result(key, measurement):
            stats = measurement.stats[key]
            usage = block_usage(stats, self.budget.limits(key, stats))
            lengths = self.reader.tensor(key_of("batch", "attention_mask", step)).sum(1).numpy()
            if stats.shape[1] >= 16:  # then each token is a block of its own
                rows = np.split(usage[: stats.shape[0]], lengths.cumsum()[:-1])
                self.report.token_errors = [[float(f"{value:.3g}") for value in row] for row in rows]

    def finish(self) -> Report:
        report = self.report
        statuses = {tensor.status for tensor in report.tensors}
        keys = [tensor.name for tensor in report.tensors]
        report.overrides = [
            str(override) if any(override.matches(key) for key in keys) else f"{override} (matches no tensor)"
            for override in self.rule.overrides
        ]
        if "fail" in statuses or not all(check.passed for check in report.checks):
            report.verdict = "fail"
            report.diagnosis = report.diagnosis or [
                Cause("missing", "some of the golden's parameters are missing")
            ]
            if self.precision.noise != "fp32":
                report.notes.append("Run the same layout in fp32, which is thousands of times sharper.")
        elif self.rule.strict and statuses - {"pass"}:
            report.verdict, report.reason = "fail", "strict: every tensor must be given, and none may be weak"
            unproven = [tensor.name for tensor in report.tensors if tensor.status != "pass"]
            report.diagnosis = [Cause("strict", f"weak or not given: {', '.join(unproven[:6])}")]
        elif "pass" not in statuses:
            report.verdict = "error"
            report.reason = (
                "Every tensor is weak or not given, so nothing was checked. Use a higher precision."
            )
        else:
            report.verdict = "pass"
        return report


def _round_up(value: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1) if value else 1.0
    return float(f"{math.ceil(value / unit) * unit:.2g}")
