"""What several reports come to."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from gradsnap.golden.summary import plural
from gradsnap.reports.findings import Finding, Hunt, heading
from gradsnap.reports.report import Report, failure


class LeftOut(str):
    """A note that names runs which were asked for and not made."""


class Reports(list[Report]):
    """A report for each run of a matrix. `left_out` names each combination that was not run, and why."""

    def __init__(
        self, reports: Iterable[Report] = (), left_out: Iterable[str] = (), hunts: Iterable[Hunt] = ()
    ) -> None:
        seen = Counter[str]()
        super().__init__(numbered(report, seen) for report in reports)
        self.left_out, self.hunts = list(left_out), list(hunts)
        self.interrupted: int | None = None  # the exit code, if a signal cut the runs short

    def interrupt(self, code: int) -> None:
        self.interrupted = code
        self.left_out.append("Interrupted, so the other runs were not made.")

    @property
    def findings(self) -> list[Finding]:
        """Under `vary`, each failure once, narrowed to the values that it needs."""
        return [finding for hunt in self.hunts for finding in hunt.findings]

    @property
    def passed(self) -> bool:
        """True where the command would exit with 0."""
        return exit_code(self) == 0

    def raise_for_failure(self) -> None:
        """Raise `Mismatch` if any run differs, or else `CouldNotRun` if any was not made."""
        __tracebackhide__ = True
        if not self.passed:
            failed = [report for report in self if not report.passed]
            raise failure(failed, [*map(heading, self.findings), *self.left_out])

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join([*map(str, self), *map(heading, self.findings), *self.left_out, tally(self)])

    def __repr__(self) -> str:
        return super().__repr__() + "".join(f" <{entry}>" for entry in self.left_out)


def numbered(report: Report, seen: Counter[str]) -> Report:
    """Commands that differ only in hidden values have one name, so each after the first gets a number."""
    seen[report.id] += 1
    if "command" in report.options and seen[report.id] > 1:
        return replace(report, id=f"{report.id} #{seen[report.id]}")
    return report


def left_out(reports: list[Report]) -> list[str]:
    return reports.left_out if isinstance(reports, Reports) else []


def hunts(reports: list[Report]) -> list[Hunt]:
    return reports.hunts if isinstance(reports, Reports) else []


def interrupted(reports: list[Report]) -> int | None:
    return reports.interrupted if isinstance(reports, Reports) else None


def exit_code(reports: list[Report]) -> int:
    verdicts = {report.verdict for report in reports}
    if "fail" in verdicts:
        return 1
    return 3 if "error" in verdicts or verdicts <= {"skip"} or interrupted(reports) else 0


def tally(reports: list[Report]) -> str:
    labels = {
        "pass": "passed",
        "fail": "failed",
        "error": "could not run",
        "skip": "skipped",
        "xfail": "failed as expected",
    }
    verdicts = [report.verdict for report in reports]
    counts = ", ".join(
        f"{verdicts.count(verdict)} {label}" for verdict, label in labels.items() if verdict in verdicts
    )
    omitted = f"; {len(left_out(reports))} left out" if left_out(reports) else ""
    found = sum(len(hunt.findings) for hunt in hunts(reports))
    findings = f"; {plural(found, 'finding')}" if hunts(reports) else ""
    return f"{plural(len(reports), 'run')}: {counts or 'none finished'}{omitted}{findings}"
