"""The Markdown report, for a pull request or a job summary.

Whatever comes from a golden or from the user's code goes in a code span or block, where it stays text.
"""

import re

from gradsnap.golden.summary import printable
from gradsnap.reports.findings import heading
from gradsnap.reports.matrix import exit_code, hunts, left_out, tally
from gradsnap.reports.report import Report, details, summary

_HEADLINES = {0: "✅", 1: "❌", 3: "⚠️"}
# In the order shown: what needs attention comes first, and survives a cut.
_VERDICTS = {"fail": "❌ fail", "error": "⚠️ error", "xfail": "🟡 xfail", "skip": "⏭️ skip", "pass": "✅ pass"}


def render(reports: list[Report], most_runs: int | None = None) -> str:
    """With `most_runs`, the heading and the overrides still cover every run."""
    shown = sorted(reports, key=lambda report: list(_VERDICTS).index(report.verdict))[:most_runs]
    lines = [f"## {_HEADLINES[exit_code(reports)]} gradsnap: {tally(reports)}", ""]
    if overrides := dict.fromkeys(override for report in reports for override in report.overrides):
        lines += ["Tolerance overrides:", "", *(f"- {_code(override)}" for override in overrides), ""]
    for finding in [finding for hunt in hunts(reports) for finding in hunt.findings][:most_runs]:
        lines += [f"### {_code(heading(finding))}", "", *_block(details(finding.report)), ""]
    lines += ["| Verdict | Run | Rule | Result |", "| --- | --- | --- | --- |", *map(_row, shown), ""]
    if len(shown) < len(reports):
        lines += [f"{len(reports) - len(shown)} more runs did not fit here.", ""]
    if omitted := left_out(reports)[:most_runs]:
        lines += ["Not run:", "", *(f"- {_code(entry)}" for entry in omitted), ""]
    for report in shown:
        if not report.passed and (found := details(report, explain_xfail=True)):
            lines += [f"### {_VERDICTS[report.verdict]} {_code(report.id)}", "", *_block(found), ""]
    if notes := dict.fromkeys(note for report in shown if report.passed for note in report.notes):
        lines += ["Notes on the runs that passed:", "", *(f"- {_code(note)}" for note in notes), ""]
    passed = (report for report in shown if report.passed)
    if entries := dict.fromkeys((report.golden, entry) for report in passed for entry in report.unexercised):
        listed = (f"- {_code(golden)}: {_code(entry)}" for golden, entry in entries)
        lines += ["Unexercised in the runs that passed:", "", *listed, ""]
    return "\n".join(lines)


def _row(report: Report) -> str:
    rule = report.rule + (", with overrides" if report.overrides else "")
    cells = (_VERDICTS[report.verdict], _code(report.id), rule, _code(summary(report)))
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _fence(text: str, shortest: int) -> str:
    """More backticks than any run of them in `text`, so that it cannot close its own span or block."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    fence = _fence(text, 1)
    gap = " " if len(fence) > 1 else ""
    return f"{fence}{gap}{printable(text)}{gap}{fence}"


def _block(lines: list[str]) -> list[str]:
    fence = _fence("\n".join(lines), 3)
    return [f"{fence}text", *(printable(line.removeprefix("  ")) for line in lines), fence]
