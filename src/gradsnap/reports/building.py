"""Build a run's report, once, from its judgement."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.diagnose import diagnose
from gradsnap.diagnosis.differences import differences
from gradsnap.diagnosis.evidence import Evidence
from gradsnap.diagnosis.location import Location
from gradsnap.diagnosis.observed import (
    causes_at_the_start,
    causes_in_a_script,
    causes_in_settings,
    only_buffers,
    stale_weights_by,
    without_a_failing_phase,
)
from gradsnap.diagnosis.optimizers import optimizer_notes
from gradsnap.diagnosis.phases import phase_of
from gradsnap.diagnosis.resuming import what_was_lost
from gradsnap.environment import environment_changes
from gradsnap.golden.keys import parse_key
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.dtypes import dtype_name
from gradsnap.judge.judge import Judgement, differs_with_any_samples
from gradsnap.observe.records import rates_of
from gradsnap.observe.snapshot.layout import RowLayout
from gradsnap.reports.report import Report

_NOTHING_LOST = "The checkpoint gave back all that was saved. Verify the second layout by itself."
_AUXILIARY_SHARES = (
    "The golden weighs each part's auxiliary loss by its share of the targets, as rescale_loss does. "
    "Adding it whole for each rank or micro-batch counts it too often."
)


def build_report(
    judgement: Judgement,
    layout_of: Callable[[int], RowLayout] = lambda step: RowLayout(0),
    tried_causes: Sequence[Cause] = (),
    **fields: Any,
) -> Report:
    """`fields` are those of the report that no judgement knows, such as its `id`.

    `tried_causes` were found by running the model again.
    """
    comparison, runs = judgement.comparison, judgement.runs
    manifest, rule, tensors = comparison.reader.manifest, comparison.rule, comparison.tensors
    fields |= {"golden": runs[0].golden, "dtype": comparison.precision.name, "rule": rule.name}
    report = Report(**fields)
    report.device, report.observed_dtype = comparison.device, dtype_name(judgement.observed, report.dtype)
    kernels = {name for ranks in judgement.records.values() for rank in ranks for name in rank.kernels}
    report.kernel, report.replayed_ties = "+".join(sorted(kernels)) or None, comparison.replayed
    if report.environment:
        report.environment_changes = environment_changes(manifest.environment, report.environment)
    for override in rule.overrides:
        matches = any(override.matches(tensor.name) for tensor in tensors)
        report.overrides.append(str(override) if matches else f"{override} (matches no tensor)")
    sketches = {key for key, entry in manifest.tensors.items() if entry.bands}
    report.sketched = sum(tensor.name in sketches and tensor.status != "not_given" for tensor in tensors)
    report.verdict, report.reason = comparison.verdict()
    report.notes += [note for run in runs for note in run.notes] + judgement.notes
    report.notes += _routing_notes(comparison, report.verdict) + _buffer_notes(comparison)
    report.notes += optimizer_notes(manifest, tensors)
    explained = dataclasses.replace(report, notes=[*report.notes])
    objection = None
    if report.verdict == "fail" and not _explain(explained, judgement, layout_of, tried_causes):
        objection = judgement.objection
    if objection and not differs_with_any_samples(comparison):
        return dataclasses.replace(report, verdict="error", reason=objection, notes=[])
    _add_what_was_lost(explained, judgement)
    if report.verdict == "fail":
        _add_place(explained, judgement)
    if objection:
        blame_only_settings(explained, judgement, objection)
    unexercised = [
        *manifest.unexercised,
        *judgement.unexercised,
        *(u for run in runs for u in run.unexercised),
    ]
    return dataclasses.replace(
        explained, tensors=tensors, checks=comparison.checks, unexercised=list(dict.fromkeys(unexercised)),
        notes=list(dict.fromkeys(explained.notes)), detectable_scale_error=comparison.detectable_scale_error,
        detectable_row_error=comparison.detectable_row_error,
    )  # fmt: skip


def _explain(
    report: Report, judgement: Judgement, layout_of: Callable[[int], RowLayout], tried: Sequence[Cause]
) -> bool:
    """Fill in a failure's cause and place. Returns whether that is a fault under any split and any draws."""
    comparison, run, causes = judgement.comparison, judgement.runs[-1], list[Cause]()
    if comparison.first_failure is not None:
        phase, results = comparison.first_failure
        facts = dataclasses.replace(run.facts, ranks=len(phase.ranks), resumed_at=judgement.resumed_at)
        facts.learning_rates = set(rates_of(phase.ranks))
        if (scale := max((rank.loss_scale for rank in phase.ranks), default=1.0)) != 1:
            facts.numbers = facts.numbers | {"the loss scale": scale}
        evidence = Evidence(
            comparison.reader, phase.measurement, results, comparison.tolerances, phase.step, facts,
            comparison.device, layout_of(phase.step).tokens(),
        )  # fmt: skip
        causes, report.first_module = diagnose(evidence)
        report.first_step, report.token_errors = phase.step, _token_errors(evidence)
        if stale := stale_weights_by(comparison, phase.step):
            causes, report.first_module = stale, None
    if seen := causes_in_a_script(judgement):
        report.first_module = None
    # Settings that differ are the cause where only the updates or no result shows them, and otherwise may be one more.
    settings = causes_in_settings(comparison)
    if {cause.cause for cause in causes} == {"optimizer"} <= {cause.cause for cause in settings}:
        causes = []
    report.diagnosis = (
        causes_at_the_start(comparison) or seen or list(tried) or only_buffers(comparison) or causes
    )
    if report.diagnosis:
        report.notes += [f"Also, {cause.evidence}." for cause in settings if cause not in report.diagnosis]
    report.diagnosis = report.diagnosis or settings or [without_a_failing_phase(comparison, report.reason)]
    if comparison.refusal:
        report.notes.append(comparison.refusal)
    # A command gets that run without being asked.
    if comparison.precision.noise != "fp32" and comparison.first_failure and not run.starts:
        report.notes.append("Run the same layout in fp32, which is thousands of times tighter.")
    report.notes += run.failure_notes
    task = comparison.reader.manifest.task
    if run.facts.own_loop and task.split > 1 and task.auxiliary_weight > 0:
        report.notes.append(_AUXILIARY_SHARES)
    return bool(seen) or any(cause.cause == "replicas" for cause in causes)


def blame_only_settings(report: Report, judgement: Judgement, objection: str) -> None:
    """Make any wrong settings the cause, where the `objection` says why the step's results prove nothing."""
    comparison = judgement.comparison
    if causes_at_the_start(comparison) or not (settings := causes_in_settings(comparison)):
        return
    step = min(key.step for t in comparison.tensors if (key := parse_key(t.name)).kind == "setting")
    report.diagnosis, report.first_module = settings, None
    report.location = Location(step, phase=phase_of(judgement, settings, step))
    report.notes = [note for note in report.notes if not any(cause.evidence in note for cause in settings)]
    report.notes.append(f"Its other differences prove nothing. {objection.splitlines()[0]}")


def _add_place(report: Report, judgement: Judgement) -> None:
    """As far as the results show it. A phase that is left open is for a command's trace to settle."""
    if not judgement.failed:
        return
    steps = [
        parse_key(tensor.name).step for tensor in judgement.comparison.tensors if tensor.status == "fail"
    ]
    steps += [parse_key(check.name).step for check in judgement.comparison.checks if not check.passed]
    step = min([*steps, report.first_step or judgement.comparison.reader.manifest.steps])
    phase = phase_of(judgement, report.diagnosis, step)
    report.location = Location(step, phase=phase, module=report.first_module)
    if judgement.comparison.reader.manifest.command:
        report.differences = differences(judgement, report.first_step, report.observed_dtype)
        report.differences += report.environment_changes


def _add_what_was_lost(report: Report, judgement: Judgement) -> None:
    """What a checkpoint lost is the cause of a failure after it, and otherwise a note."""
    if (step := judgement.resumed_at) is None:
        return
    lost = what_was_lost(judgement.runs[0].saved, judgement.runs[-1].loaded)
    # Another loss scale changes no result.
    causes = [cause for cause in lost if judgement.failed and cause.cause != "loss_scale"]
    report.notes += [f"No result shows it, but {cause.evidence}." for cause in lost if cause not in causes]
    if causes:
        report.diagnosis = [Cause(c.cause, f"on resuming at step {step}, {c.evidence}") for c in causes]
        report.first_module = None
    elif judgement.failed and not lost:
        report.notes.append(_NOTHING_LOST)
    if any(check.name == "checkpoint" for tensor in judgement.comparison.tensors for check in tensor.checks):
        report.first_step = step


def _routing_notes(comparison: Comparison, verdict: str) -> list[str]:
    notes = []
    if comparison.replayed:
        notes.append(
            f"{comparison.replayed} near-ties in expert routing were replayed as the golden has them."
        )
    if not comparison.routed_freely or comparison.tolerances is None:
        return notes
    remedy = (
        "It is replayed where the model has the golden's routers, uncompiled; in a loop, after load_weights."
    )
    if not comparison.tolerances.free_routing:
        allowance = "and this golden has no tolerance for that, so a flipped near-tie may be all that differs"
        if verdict == "fail":
            notes.append(f"Expert routing was not replayed, {allowance}. Record it again.")
        return notes
    return [
        *notes,
        f"Expert routing was not replayed, so the tolerances are those of free routing, which are looser. {remedy}",
    ]


def _buffer_notes(comparison: Comparison) -> list[str]:
    if not (names := list(dict.fromkeys(comparison.excused_buffers))):
        return []
    return [
        f"Some buffers differ, as splitting the rows may make them, and count as weak: {first_few(names)}. "
        "To check them, run the batch whole on one rank."
    ]


def _token_errors(evidence: Evidence) -> list[list[float]] | None:
    if evidence.token_usage is None or evidence.tokens is None:
        return None
    rows = np.split(evidence.token_usage, np.bincount(evidence.tokens[0]).cumsum()[:-1])
    return [[float(f"{value:.3g}") for value in row] for row in rows]
