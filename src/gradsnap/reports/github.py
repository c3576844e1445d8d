"""The GitHub Actions job summary and annotations."""

import os
import sys
from pathlib import Path

from gradsnap.golden.summary import printable
from gradsnap.reports import markdown_report
from gradsnap.reports.matrix import left_out
from gradsnap.reports.report import Report, details, summary

# GitHub drops a step's whole summary past 1 MiB. This leaves room for other commands in the step.
MAX_SUMMARY_BYTES = 2**19
# In the order sent, since GitHub shows only a step's first 10 of each level.
_LEVELS = {"fail": "error", "error": "error", "skip": "warning", "xfail": "notice"}


def publish(reports: list[Report]) -> None:
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    encoding = sys.stdout.encoding or "utf-8"  # a container's locale may be ASCII
    for line in annotations(reports):
        print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(_job_summary(reports) + "\n")
        except OSError as error:
            # As in a container that was given the variable and not the file. The verdict stands.
            print(f"note: Cannot write the job summary to {path}: {error.strerror}.", file=sys.stderr)


def _job_summary(reports: list[Report]) -> str:
    most = len(reports)
    while len((text := markdown_report.render(reports, most)).encode()) > MAX_SUMMARY_BYTES and most:
        most //= 2
    return text


def annotations(reports: list[Report]) -> list[str]:
    overrides = dict.fromkeys(override for report in reports for override in report.overrides)
    found = [_command("warning", "gradsnap: tolerance override", [override]) for override in overrides]
    if omitted := left_out(reports):
        found.append(_command("warning", "gradsnap: left out", omitted))
    for verdict, level in _LEVELS.items():
        for report in (report for report in reports if report.verdict == verdict):
            explanation = details(report, explain_xfail=True)
            lines = [summary(report), *(line.removeprefix("  ") for line in explanation)]
            found.append(_command(level, f"{verdict.upper()} {report.id}", lines, _file_and_line(report)))
    if all(report.verdict == "skip" for report in reports):
        found.append(_command("error", "gradsnap", ["Every run was skipped."]))
    return found


def _file_and_line(report: Report) -> str:
    """The properties that put an annotation on the failure's line, if that is in the repository."""
    if report.location is None or report.location.file is None:
        return ""
    file, root = Path(report.location.file).resolve(), Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    if not file.is_relative_to(root) or "site-packages" in file.parts:
        return ""
    return f"file={_property(str(file.relative_to(root)))},line={report.location.line},"


def _command(level: str, title: str, lines: list[str], properties: str = "") -> str:
    return f"::{level} {properties}title={_property(title)}::{'%0A'.join(map(_escape, lines))}"


def _property(text: str) -> str:
    return _escape(text).replace(":", "%3A").replace(",", "%2C")


def _escape(text: str) -> str:
    return printable(text).replace("%", "%25")
