"""What trying a command's flags in combination has found, and how that reads."""

import shlex
from dataclasses import dataclass, field

from gradsnap.golden.summary import plural
from gradsnap.reports.report import Report

Value = tuple[int, int]  # a name's number, and its value's


@dataclass
class Finding:
    """The fewest values, away from the baseline, with which a command still does not pass."""

    needs: dict[str, str]  # as files may show them
    report: Report  # of the run that has only these
    is_narrowed: bool = True  # false if the search was interrupted first
    other_causes: list[str] = field(default_factory=list)  # of the runs that have these values and more
    shown: dict[str, str] = field(default_factory=dict, repr=False)  # `needs`, as the terminal may show them

    @property
    def rerun(self) -> str | None:
        return self.report.rerun


@dataclass
class Hunt:
    """The search through one command's combinations."""

    golden: str
    values: dict[str, list[str]]  # as files may show them
    pairs: dict[tuple[Value, ...], Report | None]  # for each pair of values, the run that says most about it
    findings: list[Finding]  # of runs that differ
    obstacles: list[Finding]  # of runs that the script rejected, or that could not be made

    def coverage(self) -> str:
        passed = sum(report is not None and report.passed for report in self.pairs.values())
        what = "pair" if len(self.values) > 1 else "value"
        return f"{passed} of {plural(len(self.pairs), what)} in a run that passed"


def describe_values(values: dict[str, str]) -> str:
    words = (
        f"{name}={shlex.quote(value) if ' ' in value or not value else value}"
        for name, value in values.items()
    )
    return " ".join(words) or "the baseline"


def heading(finding: Finding, for_terminal: bool = False) -> str:
    values = describe_values(finding.shown if for_terminal else finding.needs)
    what = {"skip": "Rejected at start-up", "error": "Could not run"}.get(finding.report.verdict, "Fails")
    text = f"{what} with {values}"
    if not finding.is_narrowed:
        text += ", which was not narrowed to the end"
    if finding.other_causes:
        causes = ", ".join(finding.other_causes)
        text += f". Check again once it is mended, for runs with more values have other causes: {causes}"
    return text
