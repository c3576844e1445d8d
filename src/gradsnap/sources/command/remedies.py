"""After a launch whose results differ: whether that is the verdict, or another launch must be made, and how."""

import dataclasses

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.location import Location
from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import BACKWARD_KINDS
from gradsnap.golden.reader import Reader
from gradsnap.judge.judge import Judgement, differs_with_any_samples
from gradsnap.observe.plan import Feed, Plan
from gradsnap.reports.building import blame_only_settings
from gradsnap.reports.report import Report
from gradsnap.sources.command.feeding.batches import CannotFeed
from gradsnap.sources.command.feeding.choosing import FeedChoice
from gradsnap.sources.command.feeding.dealing import Steps, deal_at_model, with_feed


def follow_up(
    report: Report, judgement: Judgement, steps: Steps, plan: Plan, wish: bool | None
) -> Report | Plan:
    """`wish` is `--feed` or `--no-feed`."""
    failure = judgement.comparison.first_failure
    if failure is None or failure.phase.kinds != BACKWARD_KINDS:
        return report
    unreduced = {
        name for ranks in judgement.records.values() for rank in ranks for name in rank.reduced_in_step
    }
    again = dataclasses.replace(plan, unreduced=plan.unreduced | unreduced)
    feeding = FeedChoice(judgement, steps, failure.phase.step, wish)
    try:
        found = feeding.after(plan.feed) if plan.feed else feeding.first()
    except CannotFeed as why:
        if again != plan:
            return again
        return _without_feeding(report, judgement, str(why))
    if isinstance(found, Cause):
        notes = [note for note in report.notes if found.evidence not in note]
        report.location, report.first_module = Location(failure.phase.step, phase="data"), None
        return dataclasses.replace(report, verdict="fail", reason=None, diagnosis=[found], notes=notes)
    if found is not None:
        again = with_feed(again, found, judgement.comparison.reader.manifest)
    return report if again == plan else again


def feed_both_halves(reader: Reader, first: Steps, second: Steps) -> tuple[Feed, Feed]:
    """At the model, since a loader that resumes may fetch batches only to skip them."""
    if not (reader.manifest.command and reader.manifest.command.feedable and second):
        raise CouldNotRun(
            "With --resume, only the model's arguments can be fed, and here they cannot. Drop --feed."
        )
    try:
        return deal_at_model(reader, first), deal_at_model(reader, second)
    except CannotFeed as why:
        raise CouldNotRun(f"The golden's samples cannot be put in, because {why}.") from None


def _without_feeding(report: Report, judgement: Judgement, why: str) -> Report:
    """It could not run, unless it has a fault that no samples would mend."""
    reason = (
        f"The command has other samples or random draws than the golden, which cannot be put in, because {why}.\n"
        "Give both commands the same data, or record a reference with this run's ranks and micro-batches."
    )
    if differs_with_any_samples(judgement.comparison):
        blame_only_settings(report, judgement, reason)
        return report
    kept = ("id", "golden", "options", "rerun", "dtype", "rule", "nproc", "device", "environment", "guard")
    return Report(verdict="error", reason=reason, **{name: getattr(report, name) for name in kept})
