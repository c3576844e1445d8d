"""Launch a command once more after it has failed, with its operators traced, and say where it departs."""

import dataclasses
from pathlib import Path

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.departures import Departures
from gradsnap.diagnosis.stored_traces import read_trace
from gradsnap.diagnosis.tracing import Finding, find
from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import BACKWARD_KINDS, Key, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.rules import Rule
from gradsnap.observe.plan import Plan
from gradsnap.observe.trace import Trace
from gradsnap.precision import PRECISIONS
from gradsnap.reports.report import Report
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.runs import run_of
from gradsnap.sources.command.sandbox.scratch import scratch_parent
from gradsnap.sources.command.supervisor import launch
from gradsnap.sources.command.traces import shortened, traces_of

# These say what a tensor is like, which stays true wherever that comes from.
_KEPT_CAUSES = ("missing", "extra", "shape", "padding", "non_finite")
_COMPILER = "the same command passes without torch.compile, so the compiled code computes something else"
_ONLY_WEIGHTS = (
    "every module's output and every token's gradient is right, and the gradients of {} are not: the loss reads those "
    "weights itself or counts padding, their own backward pass is wrong, or they are summed wrongly or changed "
    "afterwards"
)
_SUMS = (
    "every module's output and every token's gradient is right, and their sums are not: gradients are accumulated or "
    "reduced wrongly, or changed after the backward pass"
)


def locate_failures(
    reports: list[Report], command: Command, plan: Plan, manifest: Manifest, rule: Rule, timeout: float
) -> None:
    """Add to one command's failing reports, if a trace could say more. Their verdicts stay.

    The last is the most precise, and its launch had this `plan`. Others that fail in the same step share its place.
    """
    *others, last = reports
    _locate(last, command, plan, manifest, rule, timeout)
    for report in others:
        if (
            last.modules
            and report.location
            and not report.location.phase
            and report.first_step == last.first_step
        ):
            report.location, report.first_module = last.location, last.first_module
            report.source_line, report.diagnosis, report.modules = (
                last.source_line,
                last.diagnosis,
                last.modules,
            )


def _locate(
    report: Report, command: Command, plan: Plan, manifest: Manifest, rule: Rule, timeout: float
) -> None:
    where = report.location
    # With --resume, the step may be the second command's.
    if (
        where is None
        or where.phase
        or where.step is None
        or "resume" in report.options
        or report.dtype == "fp8"
    ):
        return
    reader, step = Reader(Path(plan.golden or ""), manifest), where.step
    statuses = {key: t.status for t in report.tensors if (key := parse_key(t.name)).step == step}
    gradients = {key.name: status for key, status in statuses.items() if key.kind == "grad"}
    failing, loss = (
        [name for name in gradients if gradients[name] == "fail"],
        statuses.get(Key("loss", "", step)),
    )
    if not (failing or loss == "fail") or (golden := read_trace(reader, step)) is None:
        return
    try:
        trace, differs, is_split = _trace(report, command, shortened(plan, step), reader, rule, timeout)
    except CouldNotRun as error:
        report.notes.append(
            f"The place is not known, for a second launch failed: {str(error).splitlines()[0]}"
        )
        return
    if not differs and not trace.compiles:
        report.notes.append(f"A second launch matched in step {step}, so the command may not be repeatable.")
        return
    if loss == "pass" and any(cause.cause == "replicas" for cause in report.diagnosis):
        loss = None  # only the ranks' mean is known to match
    finding = Finding(cause=Cause("compiler", _COMPILER))
    if plan.mapping:
        trace.drop_projections()
    if differs:
        departures = Departures(trace, golden, is_low=PRECISIONS[report.dtype].noise != "fp32")
        finding, report.modules = find(departures, step, loss, failing), departures.module_errors()
    if finding.all_match:
        finding.location.module = report.first_module  # that holds every wrong gradient
        is_open = [cause.cause for cause in report.diagnosis] == ["unknown"]
        # A term of the loss that reads the weights themselves would leave every activation right too.
        if is_split and loss != "fail" and (2 * len(failing) > len(gradients) or not is_open):
            finding.location.phase = "reduction"
            finding.cause = Cause("accumulation", _SUMS) if is_open else None
        elif is_open and failing:
            finding.cause = Cause("unknown", _ONLY_WEIGHTS.format(first_few(failing)))
    _add(report, finding, step, manifest.steps)


def _trace(
    report: Report, command: Command, plan: Plan, reader: Reader, rule: Rule, timeout: float
) -> tuple[Trace, bool, bool]:
    """The last step's trace, whether that step's results differ this time too, and whether its batch is split."""
    with launch(command, plan, scratch_parent(), timeout) as running:
        running.give(reader.manifest)
        running.wait()
        if running.problem is not None:
            raise CouldNotRun(running.problem)
        if len(traces := traces_of(running)) < plan.steps:
            raise CouldNotRun("Some tensor of the command's cannot be traced.")
        comparison = Comparison(reader, rule, report.dtype, report.device)
        for phase in run_of(running, plan, reader, report.golden).phases:
            if (phase.step, phase.kinds) == (plan.steps, BACKWARD_KINDS):
                comparison.add_routing(phase.ranks, phase.step)
                comparison.splits_rows = sum(rank.backwards for rank in phase.ranks) > 1
                comparison.add(phase)
        return traces[-1], comparison.first_failure is not None, comparison.splits_rows


def _add(report: Report, finding: Finding, step: int, steps: int) -> None:
    if (cause := finding.cause) is not None:
        kept = [found for found in report.diagnosis if found.cause in _KEPT_CAUSES]
        if not kept and steps > 1:
            cause.evidence = f"first at step {step}: {cause.evidence}"
        report.diagnosis = kept if any(found.cause == "non_finite" for found in kept) else [*kept, cause]
    report.location = dataclasses.replace(finding.location, step=step)
    report.first_module, report.source_line = finding.location.module, finding.source_line
