"""Launch a command with the mapping that its ranks need. Imports no torch until one has started."""

import dataclasses
from typing import TYPE_CHECKING

from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import OUTSIDE, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.unexercised import first_few
from gradsnap.observe.plan import Plan
from gradsnap.reports.report import Report

if TYPE_CHECKING:
    from gradsnap.golden.reader import Reader
    from gradsnap.observe.records import StepRecord
    from gradsnap.sources.command.placing.placement import Placement
    from gradsnap.sources.command.supervisor import Launch


class Placing:
    """For all the launches of one command. The first shows what its ranks hold, and may have to be made again."""

    def __init__(self) -> None:
        self._placement: Placement | None = None
        self._unexercised: list[str] = []
        self._first_step: list[StepRecord] = []

    def wait_for_start(self, running: "Launch", plan: Plan, reader: "Reader") -> Plan | None:
        """Returns a plan if the launch must be made again, with a mapping."""
        from gradsnap.sources.command.placing.placement import place

        running.wait(for_start=True)
        if running.problem is not None:
            return None
        starts = running.records(0)
        ranks = [start.inventory for start in starts if start.inventory is not None]
        self._unexercised = sorted({entry for rank in ranks for entry in rank.unexercised})
        held = {name for start in starts for name in start.record.moments}
        frozen = [name for name, entry in reader.manifest.parameters.items() if entry.gradient == "frozen"]
        if absent := [name for name in frozen if name not in held]:
            self._unexercised.append(f"frozen weights of the golden that no rank holds: {first_few(absent)}")
        if found := place(ranks, reader):
            self._placement = found
            return dataclasses.replace(plan, found_mapping=found.rules, surveys=False)
        return None

    def note_end(self, running: "Launch") -> None:
        self._first_step = [step.record for step in running.records(1)]

    def settled(self, report: Report, golden: Manifest) -> Report:
        """Raises CouldNotRun for a failure that may be gradsnap's own."""
        report.unexercised += self._unexercised
        self._require_placed_modules(report, golden)
        if self._placement is not None:
            self._placement.settle(report, golden, self._first_step)
        return report

    def _require_placed_modules(self, report: Report, golden: Manifest) -> None:
        """One of them may be the golden's teacher, left with other random weights."""
        unplaced = sorted({name for rank in self._first_step for name in rank.unplaced_modules})
        start = golden.command and golden.command.start
        has_teacher = start and any(name.startswith(OUTSIDE) for name in start.draws)
        differs = any(t.status == "fail" and parse_key(t.name).kind == "grad" for t in report.tensors)
        if unplaced and has_teacher and differs and report.verdict == "fail":
            raise CouldNotRun(
                f"The command differs from the golden, but it calls a {first_few(unplaced)} that no optimizer "
                "holds, whose starting weights gradsnap could not match with the golden's. Build such modules as "
                "the reference does, and in its order."
            )
