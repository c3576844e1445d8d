"""Plan and make the runs that watch a user's own command. Imports no torch until one is running."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradsnap.api.command_names import describe_command
from gradsnap.api.expectations import apply_expectations
from gradsnap.api.settings import Matrix, Observer, Settings
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.shards import check_content
from gradsnap.hub.locate import locate
from gradsnap.observe.plan import Feed, Plan
from gradsnap.plugins import is_reference
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.matrix import flag, split_list
from gradsnap.sources.command.channel import LIFTED_MARK, LOWERED_MARK, plan_to_follow
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.placing.launching import Placing
from gradsnap.sources.command.sandbox.scratch import scratch_parent
from gradsnap.sources.command.side_by_side import SideBySide
from gradsnap.sources.command.supervisor import launch

COMMAND_OPTIONS = ("command", "feed", "mapping", "resume")
NOT_LIFTED = "the far tighter check in fp32, which the command cannot make"


@dataclass
class _Planned:
    matrix: Matrix
    command: Command
    plan: Plan
    manifest: Manifest
    dtype: str | None
    resume: Command | None
    placing: Placing = field(default_factory=Placing)
    resumed_feed: Feed | None = None  # for that command
    launches: SideBySide | None = None  # once it is known that several are needed


def check_command_options(options: dict[str, Any]) -> None:
    given = [name for name, value in options.items() if value is not None and value is not False]
    if "command" not in given and (alone := [name for name in given if name in COMMAND_OPTIONS]):
        raise InputError(f"{flag(alone[0])} is for a command. Give one after --, or drop it.")
    if "command" in given and (
        other := [name for name in given if name not in (*COMMAND_OPTIONS, "dtype", "dropout")]
    ):
        raise InputError(f"A command chooses its own layout, so {flag(other[0])} does not apply. Drop it.")
    if (mapping := options.get("mapping")) is not None:
        location = mapping.rpartition(":")[0] if isinstance(mapping, str) and is_reference(mapping) else None
        if location is None or (location.endswith(".py") and not os.path.isfile(location)):
            raise InputError(
                f"--mapping {mapping} names no code. Write FILE.py:NAME, with the file's path from here."
            )


def plan_commands(matrices: list[Matrix], settings: Settings) -> list[_Planned]:
    """Everything that can be refused before a command starts is refused here."""
    planned = []
    for matrix in matrices:
        options, (folder, manifest) = matrix.options, locate(matrix.golden)
        if manifest.command is None:
            raise InputError(
                f"{matrix.golden} was not recorded from a command, so it cannot judge one. Record the reference's: "
                "snap record --out DIR -- COMMAND"
            )
        can_be_fed = manifest.command.feedable or manifest.command.loader_feedable or manifest.keys("draw")
        if options.get("feed") and not can_be_fed:
            raise InputError(
                f"--feed cannot be used with {matrix.golden}: its reference uses the rows outside the model's "
                "arguments too, as for labels, and those would stay behind. Give both commands the same rows."
            )
        if manifest.sketched and matrix.rule.elementwise is not None:
            raise InputError(
                f"{matrix.golden} is sketched, so it has no elements for --exact, --rtol or --atol. Drop them."
            )
        if settings.save is not None:
            raise InputError("--save does not go with a command. Record that command, and run `snap diff`.")
        command, resume = (_command(options.get(name)) for name in ("command", "resume"))
        assert command is not None
        if resume is not None and manifest.steps < 2:
            raise InputError(
                f"{matrix.golden} has one step, so none is left to resume. Record it with --steps 3."
            )
        plan = Plan(
            manifest.steps, str(folder.resolve()), mapping=options.get("mapping"),
            elementwise=matrix.rule.elementwise, working_folder=os.getcwd(), surveys=not options.get("mapping"),
            lifts_in_training=_lifts_in_training(manifest.command.casts_down),
        )  # fmt: skip
        for dtype in split_list("dtype", options["dtype"]) if options.get("dtype") else [None]:
            plan = dataclasses.replace(plan, full_precision=dtype == "fp32", lifts=dtype == "fp32")
            saving = dataclasses.replace(plan, saves=resume is not None)
            if options.get("dropout"):
                planned.append(
                    _Planned(
                        matrix,
                        command,
                        dataclasses.replace(plan, steps=1, dropout=True),
                        manifest,
                        dtype,
                        None,
                    )
                )
            planned.append(_Planned(matrix, command, saving, manifest, dtype, resume))
    return planned


def _lifts_in_training(reference_casts: list[str] | None) -> str:
    if reference_casts is None:
        return "never"
    return "always" if reference_casts else "if_low"


def _command(given: Any) -> Command | None:
    return given if given is None or isinstance(given, Command) else Command(given)


def run_commands(planned: list[_Planned], settings: Settings, observer: Observer) -> list[Report]:
    """A command that computes in a low precision runs once more, in fp32, unless a dtype was given."""
    reports = []
    for number, item in enumerate(planned, 1):
        place = f"[{number}/{len(planned)}]"
        try:
            made, plan = _in_each_precision(item, settings, observer, place)
        finally:
            if item.launches:
                item.launches.close()
        if failed := [report for report in made if report.verdict == "fail"]:
            from gradsnap.sources.command.locating import locate_failures

            observer.on_start(f"{place} Looking for where it first differs")
            locate_failures(failed, item.command, plan, item.manifest, item.matrix.rule, settings.timeout)
        for report in made:
            reports.append(apply_expectations(report, item.matrix.expected_failures))
            observer.on_report(reports[-1])
    return reports


def _in_each_precision(
    item: _Planned, settings: Settings, observer: Observer, place: str
) -> tuple[list[Report], Plan]:
    """Also returns the plan of the most precise run that failed."""
    report = _report(item, settings, observer, place)
    if not _can_be_tighter(item, report):
        return [report], item.plan
    tighter = dataclasses.replace(item, plan=_lifted(item.plan), dtype="fp32")
    lifted = _report(tighter, settings, observer, place)
    if lifted.verdict == "error":
        report.unexercised.append(f"{NOT_LIFTED}: {(lifted.reason or '').splitlines()[0]}")
        return [report], item.plan
    return [report, lifted], tighter.plan if lifted.verdict == "fail" else item.plan


def _lifted(plan: Plan) -> Plan:
    return dataclasses.replace(plan, full_precision=True, lifts=True)


def _can_be_tighter(item: _Planned, report: Report) -> bool:
    chosen = item.dtype or item.plan.dropout or item.plan.elementwise
    expected = apply_expectations(report, item.matrix.expected_failures).verdict != report.verdict
    is_low = report.observed_dtype not in (None, "fp8") and report.dtype != "fp32"
    return is_low and not chosen and not expected and item.manifest.reference["dtype"] == "fp32"


def _report(item: _Planned, settings: Settings, observer: Observer, place: str) -> Report:
    fields = describe_command(item.matrix, item.command, item.dtype, item.plan.dropout, item.resume)
    observer.on_start(f"{place} {fields['id']}")
    try:
        while not isinstance(outcome := _run(item, settings, fields, observer.on_start), Report):
            item.plan = outcome  # which any later launch of this command starts from
        return item.placing.settled(outcome, item.manifest)
    except CouldNotRun as error:
        # Damage is bad input, though a rank met it first.
        check_content(Path(item.plan.golden or ""), item.manifest)
        dtype, rule = item.dtype or "fp32", item.matrix.rule.name
        return Report(reason=str(error), output=error.output, dtype=dtype, rule=rule, **fields)


def _run(
    item: _Planned, settings: Settings, fields: dict[str, Any], progress: Callable[[str], None]
) -> Report | Plan:
    """Launch the command. Returns a plan where that shows that it must be launched in another way."""
    if item.dtype == "fp32" and (recorded := item.manifest.reference.get("dtype")) != "fp32":
        raise CouldNotRun(
            f"The golden was recorded in {recorded}, which gradsnap could not turn off, so it is too loose to "
            "check fp32. Drop --dtype, or record a reference with fp32 weights."
        )
    if item.launches:
        item.launches.forget(lambda expected: _lifted(expected) != _lifted(item.plan))
        launching = item.launches.finished(item.plan)
    else:
        launching = launch(item.command, item.plan, scratch_parent(), settings.timeout)
    with launching as running:
        running.give(item.manifest)
        # Imported while the command starts, for that takes as long.
        import torch

        from gradsnap.golden.reader import Reader
        from gradsnap.sources.command.feeding.dealing import with_feed
        from gradsnap.sources.command.footprint import launches_that_fit
        from gradsnap.sources.command.handover import resumed_runs
        from gradsnap.sources.command.remedies import feed_both_halves, follow_up
        from gradsnap.sources.command.runs import measure_while_waiting, run_of
        from gradsnap.sources.command.verifying import report_of, report_with_dropout

        if (gpus := torch.cuda.device_count()) < settings.require_gpus:
            raise CouldNotRun(
                f"--require-gpus is {settings.require_gpus}, and torch sees {gpus}. Run `snap doctor`."
            )
        reader, golden = Reader(Path(item.plan.golden or ""), item.manifest), item.matrix.golden
        if mapped := item.placing.wait_for_start(running, item.plan, reader):
            return mapped
        measured = measure_while_waiting(running, item.plan, reader, progress)
        item.placing.note_end(running)
        fields["guard"] = running.guard
        if running.problem is not None and (again := plan_to_follow(item.plan, running.folder)):
            return again
        was_changed = any((running.folder / mark).exists() for mark in (LIFTED_MARK, LOWERED_MARK))
        if running.crashed and item.plan.full_precision and was_changed:
            running.problem = f"Lifted to fp32, which some kernels lack, it could not run. {running.problem}"
        if running.problem is not None and (item.plan.dropout or not running.steps_made()):
            raise CouldNotRun(running.problem, running.output)
        if item.plan.dropout:
            return report_with_dropout(running, fields)
        wish = item.matrix.options.get("feed")
        if item.resume is None or (running.problem is not None and not running.ended_early):
            runs = [run_of(running, item.plan, reader, golden, measured=measured)]
            report, judgement = report_of(running, runs, reader, item.matrix.rule, item.dtype, fields)
            outcome = follow_up(report, judgement, running.steps(), item.plan, wish)
            if (
                isinstance(outcome, Plan)
                and not (item.launches or item.resume)
                and _can_be_tighter(item, report)
            ):
                room = launches_that_fit([rank.footprint for rank in running.records(1)])
                item.launches = SideBySide(item.command, scratch_parent(), settings.timeout, room, progress)
                item.launches.give(item.manifest)
                item.launches.expect(outcome)
                item.launches.expect(_lifted(outcome))
            return outcome
        plan = dataclasses.replace(
            item.plan, saves=False, resumes=True, surveys=False, feed=item.resumed_feed
        )
        with launch(item.resume, plan, scratch_parent(), settings.timeout, after=running) as second:
            second.give(item.manifest)
            runs = resumed_runs(running, second, plan, reader, golden)
            report, _ = report_of(running, runs, reader, item.matrix.rule, item.dtype, fields)
            if report.verdict == "fail" and wish and not item.plan.feed:
                first, item.resumed_feed = feed_both_halves(reader, running.steps(), second.steps())
                return with_feed(item.plan, first, item.manifest)
            return report
