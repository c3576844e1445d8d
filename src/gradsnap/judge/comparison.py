"""Hold each phase of a run against the golden's tolerances, and add the findings up to a verdict."""

import functools
import math
from typing import NamedTuple

import numpy as np

from gradsnap.errors import InputError
from gradsnap.golden.keys import (
    DIAGNOSTIC_KINDS,
    GRADIENT_KINDS,
    key_of,
    parse_key,
)
from gradsnap.golden.reader import Reader
from gradsnap.judge.lasting import LastingErrors
from gradsnap.judge.results import Check, TensorResult
from gradsnap.judge.rules import Rule
from gradsnap.judge.tolerances import Tolerances
from gradsnap.judge.verdict import (
    judge_tensor,
    judge_zero_update,
    pooled_scale_error,
    row_sensitivity,
    structural_result,
    zeros_would_pass,
)
from gradsnap.observe.measure.full import FullMeasurer
from gradsnap.observe.measure.ranks import Measurement
from gradsnap.observe.measure.sketched import sketch_heat_map
from gradsnap.observe.measure.statistics import ERROR, GOLDEN, Stats
from gradsnap.observe.records import StepRecord
from gradsnap.observe.run import Phase
from gradsnap.precision import ROUNDOFF, precision_named

_HEAT_MAPS = 3


class Failure(NamedTuple):
    phase: Phase
    results: dict[str, TensorResult]


class Comparison:
    """Only a first failure's heat maps are collective. Every rank is left with the same findings."""

    def __init__(self, reader: Reader, rule: Rule, dtype: str, device: str | None) -> None:
        if reader.manifest.sketched and rule.elementwise is not None:
            raise InputError(
                f"The golden at {reader.folder} is sketched, so it has no elements for --exact, --rtol or --atol "
                "to compare. Drop them, or record it again with --from and --no-sketch."
            )
        self.reader, self.rule, self.device = reader, rule, device
        self.precision = precision_named(dtype)
        self.tolerances = Tolerances(reader, self.precision, device) if rule.elementwise is None else None
        self.tensors: list[TensorResult] = []
        self.checks: list[Check] = []  # on a step's gradients together
        self.first_failure: Failure | None = None
        self.detectable_scale_error: float | None = None
        self.detectable_row_error: float | None = None  # in the median sketched gradient
        self.refusal: str | None = None  # why a match would not be a pass, such as a dtype that is not true
        self.splits_rows = False  # over ranks or micro-batches
        self.excused_buffers: list[str] = []  # they differ, as a split may make them
        self.replayed: int | None = None  # near-ties in routing, if it was followed
        self.routed_freely = False
        # For gradients and for updates, once judged: whether zeros in their place would have failed.
        self._earned: dict[str, bool] = {}
        self._lasting = LastingErrors()

    @functools.cached_property
    def _measured(self) -> Tolerances:
        return Tolerances(self.reader, self.precision, self.device, self.routed_freely)

    def add_routing(self, ranks: list[StepRecord], step: int) -> None:
        """Before the step's results. Where nothing followed the golden's routing, the tolerances are wider."""
        manifest, noise = self.reader.manifest, self.precision.noise
        if not (keys := manifest.keys("routing", step=step)):
            return
        replayed: dict[str, set[int]] = {}  # replicas replay the same tokens, which count once
        for rank in ranks:
            # FP8 that did not show had only the near-ties of a finer dtype replayed.
            if noise != "fp8" or rank.replayed_in <= {"fp8"}:
                for key, rows in rank.replayed.items():
                    replayed.setdefault(key, set()).update(rows)
        if not replayed.keys() >= set(keys):
            if self.tolerances is not None and not self.routed_freely:
                self.tolerances = Tolerances(self.reader, self.precision, self.device, free_routing=True)
            self.routed_freely = True
        if replayed:
            self.replayed = (self.replayed or 0) + sum(map(len, replayed.values()))
        if noise in manifest.noise and (self.tolerances is None or self.tolerances.judges(keys[0])):
            for key, rows in replayed.items():
                if len(rows) > (most := manifest.noise[noise].near_ties[key].most):
                    self.checks.append(Check(key, len(rows), most, "tokens replayed"))

    def add_weights(self, measurement: Measurement) -> None:
        """Weights are listed only when they are not the golden's, to within one rounding."""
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

    def add(self, phase: Phase) -> None:
        manifest, (step, kinds, measurement, _, _) = self.reader.manifest, phase
        unknown = (key for key in measurement.problems if key not in manifest.tensors)
        extra = [key for key in unknown if parse_key(key).kind not in DIAGNOSTIC_KINDS]
        updates = manifest.keys("update", step=step) if "update" in kinds else []
        stands_still = bool(updates) and not any(manifest.tensors[key].norm for key in updates)
        results = {
            key: structural_result(key, measurement)
            or self._result(key, measurement.stats[key], stands_still)
            for key in [*manifest.keys(*kinds, step=step), *extra]
        }
        pooled = self._pooled_check(measurement, results, step) if "grad" in kinds else None
        if "grad" in kinds:
            gradients = [key for key in results if parse_key(key).kind in GRADIENT_KINDS]
            # Zeros have a fitted scale of 0, which is an error of 1.
            together = (
                pooled is not None and 0 < pooled.limit < 1 and self._any_nonzero(gradients, measurement)
            )
            self._earn("gradients", together or self._zeros_fail(gradients, measurement))
        if "update" in kinds:
            still = stands_still and any(results[key].status == "pass" for key in updates)
            self._earn("updates", still or self._zeros_fail(updates, measurement))
        self.tensors += results.values()
        self.checks += [pooled] if pooled else []
        failed = any(result.status == "fail" for result in results.values()) or (pooled and not pooled.passed)
        if failed and self.first_failure is None:
            self.first_failure = Failure(phase._replace(snapshot=None), results)
            self._add_heat_maps(phase, results)
        if self.first_failure is None and self._lasting.found is None:
            self._add_to_lasting(measurement, results, pooled)

    def _add_to_lasting(
        self, measurement: Measurement, results: dict[str, TensorResult], pooled: Check | None
    ) -> None:
        judged = {k: result for k, result in results.items() if parse_key(k).kind in ("grad", "update")}
        if pooled is not None and pooled.limit:
            gradients = [measurement.stats[key] for key in self._pooled_keys(results)]
            self._lasting.add(pooled.name, pooled_scale_error(gradients), pooled.limit)
        for key, result in judged.items():
            for check in (check for check in result.checks if check.name == "scale" and check.limit):
                self._lasting.add(key, measurement.stats[key].scale_error, check.limit)
        if self._lasting.found is not None:
            self.checks.append(self._lasting.found)

    def _pooled_keys(self, results: dict[str, TensorResult]) -> list[str]:
        judged = [key for key, result in results.items() if result.checks and result.checks[0].name == "norm"]
        # An overridden tensor is known to be off, and must not pull the others with it.
        return [key for key in judged if parse_key(key).kind == "grad" and self.rule.factor(key) == 1]

    def _result(self, key: str, stats: Stats, stands_still: bool) -> TensorResult:
        entry, (kind, name, _) = self.reader.manifest.tensors[key], parse_key(key)
        # One weight's update may be zero by the luck of rounding. Then the probes have moved it.
        if (
            kind == "update"
            and not entry.norm
            and (stands_still or (self.tolerances and not self.tolerances.noise(key)))
        ):
            return judge_zero_update(key, stats)
        # A sketch has no elements to hold to --exact, --rtol or --atol.
        tolerances = self._measured if entry.coarse and self.tolerances is None else self.tolerances
        result = judge_tensor(key, stats, entry, tolerances, self.rule)
        buffer = self.reader.manifest.buffers.get(name) if kind == "new_buffer" else None
        if result.status == "fail" and self.splits_rows and buffer and buffer.follows_split:
            self.excused_buffers.append(name)
            return TensorResult(key, "weak", [Check("non_finite", 0, 0)])
        return result

    def _any_nonzero(self, keys: list[str], measurement: Measurement) -> bool:
        pooled = (key for key in keys if parse_key(key).kind == "grad" and self.rule.factor(key) == 1)
        return any(measurement.stats[key].norm for key in pooled if key in measurement.stats)

    def _zeros_fail(self, keys: list[str], measurement: Measurement) -> bool:
        entries = self.reader.manifest.tensors
        return not all(
            zeros_would_pass(key, measurement.stats[key], entries[key], self.tolerances, self.rule)
            for key in keys
            if structural_result(key, measurement) is None
        )

    def _earn(self, what: str, earned: bool) -> None:
        self._earned[what] = self._earned.get(what, False) or earned

    def _add_heat_maps(self, phase: Phase, results: dict[str, TensorResult]) -> None:
        failing = [result for result in results.values() if result.status == "fail"]
        measured = [r for r in failing if structural_result(r.name, phase.measurement) is None]
        shaped = [r for r in measured if math.prod(phase.measurement.stats[r.name].shape) > 1]
        for result in sorted(shaped, key=lambda result: -result.usage)[:_HEAT_MAPS]:
            stats = phase.measurement.stats[result.name]
            if stats.sketch:
                result.heat_map = sketch_heat_map(stats.sketch)
            elif phase.snapshot is not None:
                result.heat_map = FullMeasurer(self.reader).heat_map(phase.snapshot, result.name, stats)

    def _pooled_check(
        self, measurement: Measurement, results: dict[str, TensorResult], step: int
    ) -> Check | None:
        keys = self._pooled_keys(results)
        if self.tolerances is None or not keys:
            return None
        error = pooled_scale_error([measurement.stats[key] for key in keys])
        limit = self.tolerances.pooled_scale_limit(step, keys)
        if step == 1:
            # What this run would have shown, in the direction that its own noise hides best.
            seen = [(abs(error), limit)]
            seen += [(c.value, c.limit) for key in keys for c in results[key].checks if c.name == "scale"]
            self.detectable_scale_error = _round_up(min(value + limit for value, limit in seen))
            sketched = {key: stats for key in keys if (stats := measurement.stats[key]).sketch}
            rows = (
                row_sensitivity(stats, self.tolerances.limits(key, stats)) for key, stats in sketched.items()
            )
            if found := [error for error in rows if error is not None]:
                self.detectable_row_error = _round_up(float(np.median(found)))
        return Check(key_of("pooled_scale", step=step), abs(error), limit, f"fitted × {1 + error:.6g}")

    def verdict(self) -> tuple[str, str | None]:
        """With a reason, where it is not the one that the tensors alone give."""
        statuses = {tensor.status for tensor in self.tensors}
        if "fail" in statuses or not all(check.passed for check in self.checks):
            return "fail", None
        if self.rule.strict and statuses - {"pass"}:
            return "fail", "strict: every tensor must be given, and none may be weak"
        if "pass" not in statuses:
            reason = f"Every tensor is weak or not given, so nothing was checked. {self._how_to_tighten()}"
            return "error", reason
        what = next((what for what in ("gradients", "updates") if what in self._earned), None)
        if what and not self._earned[what]:
            return "error", f"The run would also pass with all its {what} zeroed. {self._how_to_tighten()}"
        return ("error", self.refusal) if self.refusal else ("pass", None)

    def _how_to_tighten(self) -> str:
        of_parameters = [t for t in self.tensors if parse_key(t.name).kind in ("grad", "update")]
        if of_parameters and all(tensor.status == "not_given" for tensor in of_parameters):
            return "Check a model that has some of the golden's parameters."
        if self.tolerances is None:
            return "Lower atol and rtol, or drop them."
        if not self.precision.has_master_weights and all(
            not self.tolerances.judges(t.name) for t in of_parameters
        ):
            return f"Without fp32 master weights only the first gradients count. Use {self.precision.name}-mixed."
        return "Use a higher precision" + (", or narrow the overrides." if self.rule.overrides else ".")


def _round_up(value: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1) if value else 1.0
    return float(f"{math.ceil(value / unit) * unit:.2g}")
