"""The HTML report: one page that needs no network and no JavaScript."""

from collections import Counter
from importlib import resources

from gradsnap.reports.html_charts import depth_chart, heat_map, severity, times, token_map
from gradsnap.reports.html_tags import Content, Markup, tag
from gradsnap.reports.matrix import exit_code, tally
from gradsnap.reports.report import Report, describe_check, failures, summary

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_HEADLINES = {
    0: ("pass", "All match"),
    1: ("fail", "Something differs"),
    3: ("error", "Something could not run"),
}
_ORDER = ("fail", "error", "xfail", "skip", "pass")
_MOST_TENSORS = 100

Numbered = list[tuple[int, Report]]


def render(reports: list[Report]) -> str:
    style = resources.files("gradsnap.reports").joinpath("html_report.css").read_text(encoding="utf-8")
    numbered = list(enumerate(reports, 1))
    verdict, headline = _HEADLINES[exit_code(reports)]
    if verdict == "pass" and not all(report.passed for report in reports):
        headline = "No unexpected difference"
    goldens: dict[str, Numbered] = {}
    for number, report in numbered:
        goldens.setdefault(report.golden, []).append((number, report))
    body = [
        tag("header", tag("h1", headline), tag("p", f"gradsnap · {tally(reports)}"), class_=verdict),
        _exceptions(reports),
        tag("div", (_grid(golden, runs) for golden, runs in goldens.items()), class_="grids"),
        tag("p", "Each cell gives the run's largest error, as a multiple of its limit.", class_="legend"),
        (_run(*pair) for pair in sorted(numbered, key=lambda pair: _ORDER.index(pair[1].verdict))),
    ]
    head = tag("head", _HEAD, tag("title", f"gradsnap: {tally(reports)}"), tag("style", Markup(style)))
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _exceptions(reports: list[Report]) -> Content:
    """What the config forgave goes first, where nobody can miss it."""
    counts = Counter(f"Override: {override}" for report in reports for override in report.overrides)
    counts.update(f"Known failure, {report.reason}" for report in reports if report.verdict == "xfail")
    items = [tag("li", f"{text} ({count} run{'s' * (count > 1)})") for text, count in counts.items()]
    return tag("ul", items, class_="exceptions") if items else None


def _grid(golden: str, runs: Numbered) -> Markup:
    """How the work is split runs down, and what computes it runs across."""
    cells: dict[tuple[str, str, str], list[Markup]] = {}
    columns: dict[str, dict[str, None]] = {}
    for number, report in runs:
        backend = report.backend or "candidate"
        columns.setdefault(backend, {})[report.dtype] = None
        cells.setdefault((_row_label(report), backend, report.dtype), []).append(_cell(number, report))
    pairs = [(backend, dtype) for backend, dtypes in columns.items() for dtype in dtypes]
    backends = [tag("th", backend, colspan=len(dtypes)) for backend, dtypes in columns.items()]
    rows = [
        tag("tr", tag("th", row, scope="row"), (tag("td", cells.get((row, *pair))) for pair in pairs))
        for row in dict.fromkeys(row for row, _, _ in cells)
    ]
    head = tag(
        "thead",
        tag("tr", tag("th", golden, rowspan=2, class_="golden"), backends),
        tag("tr", (tag("th", dtype) for _, dtype in pairs)),
    )
    return tag("table", head, tag("tbody", rows), class_="matrix")


def _row_label(report: Report) -> str:
    options = [
        name.replace("_", "-") + ("" if value is True else f"={value}")
        for name, value in report.options.items()
        if name not in ("case", "trust_remote_code")
    ]
    ranks = f"{report.nproc} rank{'s' * (report.nproc > 1)}" if report.strategy else None
    words = [report.strategy, ranks, report.layout, report.device, *options]
    return " · ".join(word for word in words if word)


def _cell(number: int, report: Report) -> Markup:
    checks = [*report.checks, *(check for tensor in report.tensors for check in tensor.checks)]
    statuses = Counter(tensor.status for tensor in report.tensors)
    remarks = [
        f"{statuses[name]} {name.replace('_', ' ')}" for name in ("weak", "not_given") if statuses[name]
    ]
    remarks += [report.rule] * (report.rule != "measured") + ["override"] * bool(report.overrides)
    measured = checks and report.rule == "measured"
    return tag(
        "a",
        tag("b", report.verdict),
        f" {times(max(severity(check.usage) for check in checks))}" if measured else None,
        tag("small", ", ".join(remarks)) if remarks else None,
        href=f"#run-{number}",
        title=summary(report),
        class_=report.verdict,
    )


def _run(number: int, report: Report) -> Markup:
    failing = failures(report)
    heat_maps = [figure for tensor in failing if (figure := heat_map(tensor))]
    explanation = " Root-mean-square error of the worst tensors: rows down, the last axis across."
    # The anchor is inside, since a browser opens the <details> around a link's target.
    content = tag(
        "div",
        _findings(report),
        depth_chart(report.tensors),
        tag("p", tag("b", "Where the error lies."), explanation, class_="caption") if heat_maps else None,
        tag("div", heat_maps, class_="heat-maps") if heat_maps else None,
        token_map(report.token_errors),
        _tensor_table(report),
        _context(report),
        id=f"run-{number}",
    )
    heading = tag(
        "summary",
        tag("b", report.verdict, class_=f"badge {report.verdict}"),
        tag("code", report.id),
        tag("span", summary(report)),
    )
    return tag("details", heading, content, class_="run", open="" if report.verdict in _ORDER[:2] else None)


def _findings(report: Report) -> Markup:
    rows: list[tuple[str, Content]] = [("Reason", tag("pre", report.reason))] if report.reason else []
    rows += [("Cause", tag("b", cause.evidence)) for cause in report.diagnosis]
    if report.first_module:
        rows.append(("First to depart", tag("code", report.first_module)))
    rows += [("All gradients", describe_check(check)) for check in report.checks if not check.passed]
    rows += [("Rule", report.rule), *(("Override", override) for override in report.overrides)]
    rows += [("Note", note) for note in report.notes]
    if report.rerun:
        rows.append(("Rerun", tag("code", report.rerun, class_="command")))
    return _definitions(rows)


def _definitions(rows: list[tuple[str, Content]]) -> Markup:
    return tag("dl", ([tag("dt", label), tag("dd", content)] for label, content in rows))


def _tensor_table(report: Report) -> Content:
    unproven = [*failures(report), *(t for t in report.tensors if t.status in ("weak", "not_given"))]
    if not unproven:
        return None
    rows = [
        tag(
            "tr",
            tag("td", tensor.status.replace("_", " ")),
            tag("td", tag("code", tensor.name)),
            tag("td", times(tensor.usage) if tensor.checks else None),
            tag("td", describe_check(tensor.worst) if tensor.worst else None),
        )
        for tensor in unproven[:_MOST_TENSORS]
    ]
    head = tag("tr", (tag("th", label) for label in ("Status", "Tensor", "Of its limit", "Worst check")))
    more = len(unproven) - len(rows)
    return tag(
        "details",
        tag("summary", f"Tensors that differ, are weak or were not given ({len(unproven)})"),
        tag("table", head, rows, class_="tensors"),
        tag("p", f"The JSON report lists the other {more}.", class_="legend") if more else None,
    )


def _context(report: Report) -> Content:
    rows: list[tuple[str, Content]] = [("Since recording", change) for change in report.environment_changes]
    rows += report.environment.items()
    if speed := report.performance:
        caveat = "" if speed.representative else " (ranks share a device)"
        rows.append(
            ("step", f"{speed.step_seconds:.3g} s, {speed.peak_memory_bytes / 2**20:,.0f} MiB{caveat}")
        )
    changes = f" ({len(report.environment_changes)} changed)" if report.environment_changes else ""
    return tag("details", tag("summary", f"Environment{changes}"), _definitions(rows)) if rows else None
