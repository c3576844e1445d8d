"""The one verdict, whatever made the run: a command, a user's loop, our own step, or stored results."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gradsnap.golden.keys import BACKWARD_KINDS, parse_key
from gradsnap.golden.reader import Reader
from gradsnap.judge.checkpoint import lost_tensors
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.draws import judge_draws
from gradsnap.judge.dtypes import choose_dtype, untrue_dtype
from gradsnap.judge.rules import Rule
from gradsnap.judge.settings import judge_scales, judge_settings, later_rates
from gradsnap.judge.splits import own_sums_objection, randomness_objection, split_objection
from gradsnap.judge.start import judge_start
from gradsnap.observe.records import IN_THE_LOSS, Observed, StepRecord
from gradsnap.observe.run import Run

_ANY_SPLIT = ("weight", "buffer", "setting")  # kinds of result that no split or draw changes
_NO_FP8 = (
    "FP8: no FP8 tensor or module was seen. Turn FP8 on in the model, or check it as bf16, which is tighter."
)
_NO_AVERAGE = (
    "the reference's moving average of the weights (an ema, or a teacher): none was found that this run updates "
    "in place, in fp32"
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
    objection: str | None = None  # why its steps' results prove nothing, as under another split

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
    if first.weights is not None and first.starts:
        failures, judgement.unexercised = judge_start(reader, first.weights, first.starts, dtype)
        comparison.tensors += failures
    elif first.weights is not None:
        comparison.add_weights(first.weights)
    _judge_steps(judgement, first)
    if last is not first:
        _judge_resumed(judgement, first, last)
    if reader.manifest.command and reader.manifest.command.settings and first.starts:
        comparison.tensors += judge_settings(reader.manifest, judgement.records)
        last_ranks = judgement.records.get(reader.manifest.steps)
        if reader.manifest.command.settings.schedule and last_ranks and not later_rates(last_ranks):
            judgement.unexercised.append(
                "the rest of the learning rate's schedule, for no torch scheduler gives it"
            )
    comparison.tensors += judge_scales(judgement.records)
    if any(rank.draws for ranks in judgement.records.values() for rank in ranks):
        comparison.tensors += judge_draws(reader.manifest, judgement.records)
    if last.problem is not None:
        if not judgement.failed:
            raise last.problem
        notes += str(last.problem).splitlines()[:1]
    comparison.refusal = untrue_dtype(judgement.observed, comparison.precision)
    judged_gradients = any(parse_key(tensor.name).kind == "grad" for tensor in comparison.tensors)
    if dtype == "fp8" and "fp8" not in judgement.observed.compute and judged_gradients:
        judgement.unexercised.append(_NO_FP8)
    not_given = (parse_key(tensor.name) for tensor in comparison.tensors if tensor.status == "not_given")
    averaged = (reader.manifest.parameters[key.name] for key in not_given if key.kind == "average")
    if any(parameter.gradient == "recorded" for parameter in averaged):
        judgement.unexercised.append(_NO_AVERAGE)
    if comparison.verdict()[0] == "fail":
        judgement.objection = _objection(judgement)
    return judgement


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


def differs_with_any_samples(comparison: Comparison) -> bool:
    """Wrong weights, a lossy checkpoint, and results that are absent or not finite, fail under any split too."""
    for tensor in (tensor for tensor in comparison.tensors if tensor.status == "fail"):
        failed = {check.name for check in tensor.checks if not check.passed}
        if (
            failed & {"missing", "shape", "non_finite", "checkpoint"}
            or parse_key(tensor.name).kind in _ANY_SPLIT
        ):
            return True
    return False


def _objection(judgement: Judgement) -> str | None:
    comparison = judgement.comparison
    if objection := own_sums_objection(list(judgement.records.values())):
        return objection
    phase = comparison.first_failure.phase if comparison.first_failure else None
    step = phase.step if phase else min(judgement.records)
    ranks = judgement.records[step]
    if _joined_its_samples(comparison):
        return None
    objection = split_objection(comparison.reader, judgement.runs[0].golden, step, ranks)
    if objection is None and phase and (phase.step, phase.kinds) == (1, BACKWARD_KINDS):
        return randomness_objection(comparison.reader, comparison.device, ranks)
    return objection


def _joined_its_samples(comparison: Comparison) -> bool:
    """Under another split, a contrastive loss would have another value, and most gradients would differ too."""
    recorded, failure = comparison.reader.manifest.command, comparison.first_failure
    if not (recorded and failure and recorded.interacting_module == IN_THE_LOSS):
        return False
    passed = {
        kind: [r.status == "pass" for key, r in failure.results.items() if parse_key(key).kind == kind]
        for kind in ("loss", "grad")
    }
    return any(passed["loss"]) or sum(passed["grad"]) > len(passed["grad"]) / 2
