"""The JUnit XML report: a suite for each golden, and a case for each run."""

from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from gradsnap.golden.summary import printable
from gradsnap.reports.matrix import interrupted, left_out
from gradsnap.reports.report import Report, details, headline, public_rerun, summary

_OUTCOMES = {"fail": "failure", "error": "error", "skip": "skipped", "xfail": "skipped"}
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
_MOST_TENSORS = 20


def render(reports: list[Report]) -> str:
    omitted = [Report(entry, "left out", "skip", reason=entry) for entry in left_out(reports)]
    if interrupted(reports):
        reports = [*reports, Report("the other runs", "gradsnap", reason="Interrupted.")]
    elif all(report.verdict == "skip" for report in reports):
        # Viewers show a file of skips as a success.
        reports = [*reports, Report("any run", "gradsnap", reason="Every run was skipped.")]
    reports = [*reports, *omitted]
    root = Element("testsuites", name="gradsnap")
    suites = {
        golden: SubElement(root, "testsuite", name=printable(golden))
        for golden in dict.fromkeys(report.golden for report in reports)
    }
    seen = Counter[str]()
    for report in reports:
        # GitLab keeps one case of each name, and the one that it drops could be the failure.
        seen[report.id] += 1
        suffix = f" ({seen[report.id]})" if seen[report.id] > 1 else ""
        suites[report.golden].append(_case(report, report.id + suffix))
    for element in (root, *suites.values()):
        for attribute, tag in _COUNTS.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _case(report: Report, name: str) -> Element:
    # `printable` also removes the control characters that XML cannot hold.
    case = Element("testcase", classname=printable(report.golden), name=printable(name))
    if report.performance:
        case.set("time", f"{report.performance.step_seconds:.3f}")
    properties = SubElement(case, "properties")
    for key, value in _properties(report):
        SubElement(properties, "property", name=key, value=printable(value))
    explanation = details(report, _MOST_TENSORS, explain_xfail=True)
    lines = [headline(report), *explanation]
    text = "\n".join(map(printable, lines))
    if report.verdict in _OUTCOMES:
        causes = [cause.evidence for cause in report.diagnosis]
        message = printable((report.reason or "; ".join(causes) or summary(report)).splitlines()[0])
        SubElement(case, _OUTCOMES[report.verdict], type=report.verdict, message=message).text = text
    if report.verdict not in ("fail", "error"):
        SubElement(case, "system-out").text = text
    return case


def _properties(report: Report) -> list[tuple[str, str]]:
    statuses = Counter(tensor.status for tensor in report.tensors)
    optional = {"guard": report.guard, "rerun": public_rerun(report)}
    return [
        ("rule", report.rule),
        *((status, str(statuses[status])) for status in ("weak", "not_given")),
        *(("override", override) for override in report.overrides),
        *(("unexercised", entry) for entry in report.unexercised),
        *((name, value) for name, value in optional.items() if value),
    ]
