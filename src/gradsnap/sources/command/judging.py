"""Judge what a watched command's ranks measured, and explain a failure by what they saw."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.evidence import RunFacts
from gradsnap.diagnosis.samples import explain_rows
from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import BACKWARD_KINDS, OPTIMIZER_KINDS, key_of, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.dropout import judge_dropout
from gradsnap.judge.results import Check, TensorResult
from gradsnap.judge.rules import Rule
from gradsnap.judge.splits import excused
from gradsnap.judge.verdict import pooled_scale_error
from gradsnap.observe.measure.full import FullMeasurer
from gradsnap.observe.measure.ranks import Measurement, RankSums, combine
from gradsnap.observe.measure.statistics import Stats
from gradsnap.observe.snapshot.layout import RowLayout
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.precision import PRECISIONS, ROUNDOFF
from gradsnap.reports.building import build_report
from gradsnap.reports.report import Report
from gradsnap.sources.command.channel import Plan
from gradsnap.sources.command.handover import Resumed
from gradsnap.sources.command.records import Step, even_tokens, learning_rates, mean_loss, no_sums
from gradsnap.sources.command.reference import DROPOUT
from gradsnap.sources.command.samples import rows_of, stored_calls
from gradsnap.sources.command.sketches import combine_ranks
from gradsnap.sources.command.supervisor import Launch

_BLUNTER = ("fp32", "tf32", "fp16-mixed", "bf16-mixed", "fp8", "fp16", "bf16")
RANDOM = "The model's forward pass draws random numbers, other than for the dropout that gradsnap turns off."


def judge_launch(
    launch: Launch,
    plan: Plan,
    manifest: Manifest,
    rule: Rule,
    named: str | None,
    fields: dict[str, Any],
    resumed: Resumed | None = None,
) -> Report:
    """`named` is the dtype that the user gave. Steps made before a crash still count, but only to fail."""
    assert plan.golden is not None
    if not launch.steps_made():
        raise CouldNotRun(launch.problem, launch.output)
    reader, starts = Reader(Path(plan.golden), manifest), launch.records(0)
    launches = [launch, resumed.second] if resumed else [launch]
    last = [rank for each in launches if each.steps_made() for rank in each.records(each.steps_made())]
    ran, problem = max((rank.dtype for rank in last), key=_BLUNTER.index), launches[-1].problem
    dtype, notes = _budget_dtype(ran, named, manifest, rule)
    comparison = Comparison(reader, rule, dtype, starts[0].device)
    weights = combine_ranks((start.weights for start in starts), reader).stats
    causes, unexercised = _judge_start(comparison, weights, ran)
    steps = _judge_steps(comparison, launch, resumed.after if resumed else manifest.steps)
    if resumed is not None:
        sound = not causes and comparison.first_failure is None
        comparison.tensors += resumed.lost_weights()
        steps += _judge_steps(comparison, resumed.second, manifest.steps)
        lost, notes = resumed.causes(reader), notes + resumed.notes()
        if sound and comparison.verdict()[0] == "fail":
            causes = lost
        else:  # results decide, and a loss scale, say, changes none
            notes += [f"After resuming, {cause.evidence}." for cause in lost]
    if problem is not None and comparison.verdict() != ("fail", None):
        raise CouldNotRun(problem, launches[-1].output)
    notes += (problem or "").splitlines()[:1]
    unexercised += _unexercised(plan, manifest, last)
    facts = RunFacts({"the number of ranks": len(starts), "the accumulation count": last[0].passes.backwards})
    fields = fields | {"nproc": len(starts), "environment": starts[0].environment, "unexercised": unexercised}
    fields |= {"observed_dtype": ran, "guard": launch.guard}
    causes = causes or _observed_causes(comparison, steps)
    report = build_report(
        comparison, facts, lambda step: RowLayout(0), notes, observed_causes=causes, **fields
    )
    return report if causes else excused(report, _other_draws(comparison, steps[0], report))


def _other_draws(comparison: Comparison, ranks: list[Step], report: Report) -> str | None:
    """Why a difference in the first gradients proves nothing, if it does not."""
    reader, phase = comparison.reader, comparison.first_failure
    if not (phase and phase.step == 1 and reader.manifest.command and reader.manifest.command.random):
        return None
    reference = reader.manifest.reference
    own = (len(ranks), comparison.device, sum(rank.passes.forwards for rank in ranks))
    if (
        own == (reference["nproc"], reference["device"], len(stored_calls(reader, 1)))
        or any(parse_key(key).kind in OPTIMIZER_KINDS for key in phase.results)
        or any(cause.cause == "replicas" for cause in report.diagnosis)
    ):
        return None
    return (
        f"{RANDOM} This run has other ranks, micro-batches or devices than the reference, so it draws others, and "
        "its results differ.\nTurn that randomness off in both commands, and record again."
    )


def judge_with_dropout(launch: Launch, fields: dict[str, Any]) -> Report:
    if launch.problem is not None:
        raise CouldNotRun(launch.problem, launch.output)
    ranks, start = launch.records(1), launch.records(0)[0]
    fields = fields | {"nproc": len(ranks), "device": start.device}
    fields |= dict.fromkeys(("dtype", "observed_dtype"), ranks[0].dtype)
    return judge_dropout([rank.dropout for rank in ranks], environment=start.environment, **fields)


def _judge_steps(comparison: Comparison, launch: Launch, last: int) -> list[list[Step]]:
    """Returns what the ranks saw in each, without their measurements."""
    steps, measured = [], measured_steps(launch, comparison.reader, comparison.rule.elementwise)
    for step, ranks, backward, update in itertools.islice(measured, last - launch.first_step + 1):
        steps.append([dataclasses.replace(rank, backward=no_sums(), update=no_sums()) for rank in ranks])
        comparison.judge(backward, step, BACKWARD_KINDS)
        comparison.judge(update, step, OPTIMIZER_KINDS)
    return steps


def _budget_dtype(ran: str, named: str | None, manifest: Manifest, rule: Rule) -> tuple[str, list[str]]:
    recorded = manifest.reference["dtype"]
    if named and _is_less_precise(ran, named):
        raise CouldNotRun(
            f"The command computes in {ran}, which gradsnap cannot turn off, so it cannot be checked as {named}. Drop "
            "--dtype, or give the command fp32 weights."
        )
    dtype = max(named or ran, ran, recorded, key=_BLUNTER.index)
    if rule.elementwise is None and PRECISIONS[dtype].noise not in manifest.noise:
        raise CouldNotRun(
            f"The command computes in {dtype}, and the golden has no noise measured for that. Record it again with "
            f"{dtype} in --calibrate, or turn autocast and TF32 off with --dtype fp32."
        )
    why = f"the golden was recorded in {recorded}" if dtype == recorded else "--dtype asks"
    return dtype, [f"The command ran in {ran}, and is judged as {dtype}, as {why}."] * (dtype != ran)


def _is_less_precise(ran: str, named: str) -> bool:
    one, other = PRECISIONS[ran], PRECISIONS[named]
    lost_masters = other.has_master_weights and not one.has_master_weights
    return lost_masters or ROUNDOFF[one.noise] > ROUNDOFF[other.noise] or ran == "fp8" != named


def other_weights(weights: dict[str, Stats], dtype: str) -> list[str]:
    """Those that are not the golden's, to within one rounding."""
    rounding = 1.001 * ROUNDOFF[PRECISIONS[dtype].noise if dtype != "tf32" else "fp32"]
    return [key for key, stats in weights.items() if not stats.error <= rounding * stats.norm]


def _judge_start(
    comparison: Comparison, weights: dict[str, Stats], ran: str
) -> tuple[list[Cause], list[str]]:
    split = [key for key, stats in weights.items() if stats.replica_gap > 1e-5 * stats.error]
    for key in split:
        gap = weights[key].replica_gap / (weights[key].norm or 1.0)
        comparison.tensors.append(
            TensorResult(key, "fail", [Check("replicas", gap, 0, "between ranks, at the start")])
        )
    if split:
        text = (
            f"replicas disagree before the first step: ranks start from different values of {len(split)} "
            f"weights, first {split[0]}. Seed every rank alike, or broadcast the weights"
        )
        return [Cause("replicas", text)], []
    other = other_weights(weights, ran)
    if other and comparison.reader.manifest.sketched:
        raise CouldNotRun(
            f"{len(other)} starting weights are not the golden's, first {other[0]}, and a sketched golden has "
            "none to put in. Give both commands one seed or one checkpoint, or record without --sketch."
        )
    text = f"initialisation: {len(other)} starting weights were not the golden's, so the golden's were put in"
    return [], [f"{text}. Load one checkpoint in both commands to check it"] * bool(other)


def _unexercised(plan: Plan, manifest: Manifest, last: list[Step]) -> list[str]:
    found = [DROPOUT] * (DROPOUT not in manifest.unexercised and any(rank.had_dropout for rank in last))
    found += [
        "the loader, for --feed put the golden's rows in place of its own. Drop --feed to check it"
    ] * plan.feed
    if plan.full_precision and (asked := sorted({name for rank in last for name in rank.asked_for})):
        found.append(
            f"the script's {' and '.join(asked)}, which --dtype fp32 turned off. Verify without it too"
        )
    return found


def measured_steps(
    launch: Launch, reader: Reader, elementwise: tuple[float, float] | None = None
) -> Iterator[tuple[int, list[Step], Measurement, Measurement]]:
    """Each step's number, its ranks' records, and the measurements of its backward pass and of its update."""
    measurer = FullMeasurer(reader)
    for step in range(launch.first_step, launch.steps_made() + 1):
        ranks: list[Step] = launch.records(step)
        backward = combine_ranks((rank.backward for rank in ranks), reader)
        snapshot, key, loss = Snapshot(), key_of("loss", step=step), mean_loss(ranks)
        if (
            loss is None
            or key not in reader.manifest.tensors
            or _is_a_convention(loss, reader, key, backward)
        ):
            backward.not_given.add(key)
        else:
            snapshot.add_scalar(key, loss)
            backward.stats |= combine(
                [RankSums(measurer.parts(snapshot, elementwise), {}, set())], measurer
            ).stats
        yield step, ranks, backward, combine_ranks((rank.update for rank in ranks), reader)


def _is_a_convention(loss: float, reader: Reader, key: str, backward: Measurement) -> bool:
    """Whether the script back-propagates a multiple of its loss, and makes up for that in the gradients.

    Summing them over ranks does so, as does dividing them by a count afterwards. The loss is then not known.
    """
    ratio = loss / (float(reader.tensor(key)) or math.inf)
    gradients = [stats for name, stats in backward.stats.items() if parse_key(name).kind == "grad"]
    if (
        not 0 < ratio < math.inf
        or not abs(pooled_scale_error(gradients)) < 0.1
        or is_clipped_by_hand(reader.manifest)
    ):
        return False
    multiple = max(ratio, 1 / ratio)
    return multiple > 1.5 and abs(multiple / round(multiple) - 1) < 0.01


def is_clipped_by_hand(manifest: Manifest) -> bool:
    """Gradients that have one norm at every step were read after some clipping."""
    steps = (manifest.keys("grad", step=step) for step in range(1, manifest.steps + 1))
    exact = manifest.command.gradient_norms if manifest.command else {}  # a sketch's is only near
    norms = [
        math.hypot(*(exact.get(key, manifest.tensors[key].norm) or 0.0 for key in keys)) for keys in steps
    ]
    moved = any(manifest.tensors[key].norm for key in manifest.keys("update"))
    return moved and len(norms) > 1 and max(norms) < (1 + 1e-5) * min(norms)


def _observed_causes(comparison: Comparison, steps: list[list[Step]]) -> list[Cause]:
    recorded, phase = comparison.reader.manifest.command, comparison.first_failure
    if phase is None or recorded is None:
        return []
    index, ranks, cause = phase.step - 1, steps[phase.step - 1], None
    if any(parse_key(key).kind in OPTIMIZER_KINDS for key in phase.results):
        cause = _learning_rate(ranks, recorded.learning_rates[index], recorded.scheduler_steps[index])
    else:
        later = [row for others in steps[phase.step :] for rank in others for row in rank.passes.rows]
        # Under a wrapper, as in Lightning's DDP, the first module to be called may be given something else.
        arguments = {next(iter(call)) for call in stored_calls(comparison.reader, phase.step)}
        golden, own = rows_of(comparison.reader, phase.step), [rank.passes.rows for rank in ranks]
        cause = explain_rows(golden, own, later, same_argument=ranks[0].passes.argument in arguments)
        if cause is None and recorded.even_tokens[index] and not even_tokens(ranks):
            weights = [weight for rank in ranks for weight in rank.passes.token_weights if weight]
            text = (
                f"a mean of means: a target counts up to {max(weights) / min(weights):.3g} times as much on "
                "one rank or micro-batch as on another, and in the golden all count alike. Divide each one's "
                "summed loss by the global count of targets"
            )
            cause = Cause("normalisation", text)
    return [Cause(cause.cause, f"first at step {phase.step}: {cause.evidence}")] if cause else []


def _learning_rate(ranks: list[Step], golden: list[float], scheduler_steps: int) -> Cause | None:
    own, stepped = learning_rates(ranks), ranks[0].scheduler_steps
    if not own or not golden or (len(own) == len(golden) and all(map(math.isclose, own, golden))):
        return None
    listed = [", ".join(f"{rate:.6g}" for rate in rates) for rates in (own, golden)]
    text = f"the gradients are right, and the learning rate is {listed[0]} where the golden's is {listed[1]}"
    if stepped != scheduler_steps:
        each = ", as when it is stepped for each micro-batch" * (
            stepped > scheduler_steps and ranks[0].passes.backwards > 1
        )
        text += f". Its schedule advanced by {stepped} for this update, the reference's by {scheduler_steps}{each}"
    return Cause("schedule", text)
