"""The one verdict, whatever made the run: a command, a user's loop, our own step, or stored results."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import BACKWARD_KINDS, parse_key
from gradsnap.golden.reader import Reader
from gradsnap.judge.checkpoint import lost_tensors
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.dtypes import choose_dtype, dtype_name, untrue_dtype
from gradsnap.judge.results import Check, TensorResult
from gradsnap.judge.rules import Rule
from gradsnap.judge.splits import randomness_objection, split_objection
from gradsnap.observe.measure.ranks import Measurement
from gradsnap.observe.records import Observed, StepRecord
from gradsnap.observe.run import Run
from gradsnap.precision import PRECISIONS, ROUNDOFF

_NO_FP8 = (
    "FP8: no FP8 tensor or module was seen. Turn FP8 on in the model, or check it as bf16, which is tighter."
)
_NO_LATER_UPDATE = (
    "The optimizer's state after loading: every later update is weak or zero. Use a higher precision."
)


@dataclass
class Judgement:
    comparison: Comparison
    runs: Sequence[Run]
    records: dict[int, list[StepRecord]] = field(default_factory=dict)  # each rank's, by step
    observed: Observed = field(default_factory=Observed)
    notes: list[str] = field(default_factory=list)
    unexercised: list[str] = field(default_factory=list)
    resumed_at: int | None = None  # the first step after a checkpoint, if all before it passed
    objection: str | None = None  # why its failure proves nothing, as under another split

    @property
    def failed(self) -> bool:
        """Whether some result differs."""
        return self.comparison.verdict() == ("fail", None)


def judge(reader: Reader, runs: Sequence[Run], rule: Rule) -> Judgement:
    """A second run has resumed from the first's checkpoint. Steps made before a crash count, but only to fail."""
    first, last = runs[0], runs[-1]
    dtype, notes = choose_dtype(last, reader.manifest, rule)
    comparison = Comparison(reader, rule, dtype, first.device)
    judgement = Judgement(comparison, runs, notes=notes)
    if first.weights is not None:
        _judge_start(judgement, first.weights, first.weights_replaced)
    _judge_steps(judgement, first)
    if last is not first:
        _judge_resumed(judgement, first, last)
    if last.problem is not None:
        if not judgement.failed:
            raise last.problem
        notes += str(last.problem).splitlines()[:1]
    comparison.refusal = untrue_dtype(judgement.observed, comparison.precision)
    judged_gradients = any(parse_key(tensor.name).kind == "grad" for tensor in comparison.tensors)
    if dtype == "fp8" and "fp8" not in judgement.observed.compute and judged_gradients:
        judgement.unexercised.append(_NO_FP8)
    if comparison.verdict()[0] == "fail":
        judgement.objection = _objection(judgement)
    return judgement


def _judge_start(judgement: Judgement, weights: Measurement, replaced: bool) -> None:
    """Other weights fail, unless the golden's were put in their place. Replicas must agree in any case."""
    comparison = judgement.comparison
    if not replaced:
        return comparison.add_weights(weights)
    split = {key: stats for key, stats in weights.stats.items() if stats.replica_gap > 1e-5 * stats.error}
    for key, stats in split.items():
        check = Check("replicas", stats.replica_gap / (stats.norm or 1.0), 0, "between ranks, at the start")
        comparison.tensors.append(TensorResult(key, "fail", [check]))
    ran = dtype_name(judgement.runs[0].precision or Observed()) or "fp32"
    if split or not (other := other_weights(weights, ran)):
        return
    if comparison.reader.manifest.sketched:
        raise CouldNotRun(
            f"{len(other)} starting weights are not the golden's, first {other[0]}, and a sketched golden has "
            "none to put in. Give both commands one seed or one checkpoint, or record without --sketch."
        )
    judgement.unexercised.append(
        f"initialisation: {len(other)} starting weights were not the golden's, so the golden's were put in. Load "
        "one checkpoint in both commands to check it"
    )


def other_weights(weights: Measurement, dtype: str) -> list[str]:
    """Those that are not the golden's, to within one rounding."""
    rounding = 1.001 * ROUNDOFF[PRECISIONS[dtype].noise if dtype != "tf32" else "fp32"]
    return [key for key, stats in weights.stats.items() if not stats.error <= rounding * stats.norm]


def _judge_steps(judgement: Judgement, run: Run) -> None:
    comparison = judgement.comparison
    for phase in run.phases:
        if phase.step not in judgement.records:
            comparison.add_routing(phase.ranks, phase.step)
        judgement.records[phase.step] = phase.ranks
        for rank in phase.ranks:
            judgement.observed |= rank.precision
        comparison.splits_rows |= sum(rank.backwards for rank in phase.ranks) > 1
        comparison.add(phase)


def _judge_resumed(judgement: Judgement, first: Run, second: Run) -> None:
    comparison, step = judgement.comparison, max(judgement.records) + 1
    if not judgement.failed:
        judgement.resumed_at = step
    comparison.tensors += lost_tensors(first.saved, second.loaded, step)
    earlier, entries = len(comparison.tensors), comparison.reader.manifest.tensors
    _judge_steps(judgement, second)
    updates = [
        t for t in comparison.tensors[earlier:] if parse_key(t.name).kind == "update" and t.name in entries
    ]
    if not any(tensor.status != "weak" and entries[tensor.name].norm for tensor in updates):
        judgement.unexercised.append(_NO_LATER_UPDATE)


def _objection(judgement: Judgement) -> str | None:
    """Wrong weights, a lossy checkpoint, and results that are absent or not finite, fail under any split."""
    comparison = judgement.comparison
    for tensor in (tensor for tensor in comparison.tensors if tensor.status == "fail"):
        failed = {check.name for check in tensor.checks if not check.passed}
        if (
            failed & {"missing", "shape", "non_finite", "checkpoint"}
            or parse_key(tensor.name).kind == "weight"
        ):
            return None
    phase = comparison.first_failure.phase if comparison.first_failure else None
    step = phase.step if phase else min(judgement.records)
    ranks = judgement.records[step]
    objection = split_objection(comparison.reader, judgement.runs[0].golden, step, ranks)
    if objection is None and phase and (phase.step, phase.kinds) == (1, BACKWARD_KINDS):
        return randomness_objection(comparison.reader, comparison.device, ranks)
    return objection
