"""The HTML report: one page that needs no network and no JavaScript."""

from collections import Counter
from typing import Any

import jinja2

from gradsnap.golden.summary import plural, printable
from gradsnap.reports import html_charts, html_hunts
from gradsnap.reports.matrix import exit_code, left_out, tally
from gradsnap.reports.module_tree import module_tree
from gradsnap.reports.report import (
    Report,
    check_subject,
    describe_check,
    earliest_checks,
    earliest_failures,
    failures,
    option_words,
    public_rerun,
    summary,
    where,
)

_ORDER = ("fail", "error", "xfail", "skip", "pass")


def render(reports: list[Report]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gradsnap.reports", "."),
        autoescape=True,
        finalize=_without_control_characters,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    functions = (
        check_subject,
        describe_check,
        exit_code,
        failures,
        left_out,
        printable,
        public_rerun,
        summary,
        tally,
        where,
        module_tree,
        earliest_checks,
        earliest_failures,
    )
    environment.filters |= {function.__name__: function for function in functions}
    numbered = list(enumerate(reports, 1))
    forgiven = Counter(f"Override: {override}" for report in reports for override in report.overrides)
    forgiven.update(f"Known failure, {report.reason}" for report in reports if report.verdict == "xfail")
    return environment.get_template("html_report.jinja").render(
        reports=reports,
        forgiven=forgiven,
        grids=[_grid(golden, numbered) for golden in dict.fromkeys(report.golden for report in reports)],
        runs=sorted(numbered, key=lambda pair: _ORDER.index(pair[1].verdict)),
        charts=html_charts,
        hunts=html_hunts.tables(reports),
    )


def _without_control_characters(value: Any) -> Any:
    """Escaping leaves them in. A macro's output is not a plain str, and has been through here already."""
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value


def _grid(golden: str, numbered: list[tuple[int, Report]]) -> dict[str, Any]:
    """How the work is split runs down, and what computes it runs across."""
    rows: dict[str, dict[tuple[str, str], list[dict[str, Any]]]] = {}
    columns: dict[str, dict[str, None]] = {}
    for number, report in numbered:
        if report.golden == golden:
            backend, row = report.backend or "candidate", rows.setdefault(_row_label(report), {})
            columns.setdefault(backend, {})[report.dtype] = None
            row.setdefault((backend, report.dtype), []).append(_cell(number, report))
    pairs = [(backend, dtype) for backend, dtypes in columns.items() for dtype in dtypes]
    return {"golden": golden, "backends": columns, "columns": pairs, "rows": rows}


def _row_label(report: Report) -> str:
    ranks = plural(report.nproc, "rank") if report.strategy else None
    words = [report.strategy, ranks, report.layout, report.device, *option_words(report.options)]
    return " · ".join(word for word in words if word)


def _cell(number: int, report: Report) -> dict[str, Any]:
    checks = [*report.checks, *(check for tensor in report.tensors for check in tensor.checks)]
    statuses = Counter(tensor.status for tensor in report.tensors)
    remarks = [
        f"{statuses[name]} {name.replace('_', ' ')}" for name in ("weak", "not_given") if statuses[name]
    ]
    if report.unexercised:
        remarks.append(f"{len(report.unexercised)} unexercised")
    if report.sketched:
        remarks.append("sketched")
    if report.rule != "measured":
        remarks.append(report.rule)
    if report.overrides:
        remarks.append("override")
    usages = [html_charts.severity(check.usage) for check in checks if report.rule == "measured"]
    return {"number": number, "report": report, "usages": usages, "remarks": remarks}
