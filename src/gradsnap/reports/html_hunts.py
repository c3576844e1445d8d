"""What the HTML page shows of each hunt: its findings, and a grid of its pairs of values."""

from typing import Any

from gradsnap.reports.findings import Hunt, Value, heading
from gradsnap.reports.matrix import hunts
from gradsnap.reports.report import Report


def tables(reports: list[Report]) -> list[dict[str, Any]]:
    numbers = {id(report): number for number, report in enumerate(reports, 1)}
    return [_table(hunt, numbers) for hunt in hunts(reports)]


def _table(hunt: Hunt, numbers: dict[int, int]) -> dict[str, Any]:
    """Each name but the first runs down, and each but the last across. A cell is None above the diagonal."""

    def cell(*pair: Value) -> tuple[str, int | None] | None:
        if pair not in hunt.pairs:
            return None
        report = hunt.pairs[pair]
        if report is None:
            return "untried", None
        return report.verdict, numbers.get(id(report))

    names = list(hunt.values.items())
    across = [
        (place, number) for place, (_, values) in enumerate(names[:-1]) for number in range(len(values))
    ]
    rows = []
    for place, (name, values) in enumerate(names):
        for number, label in enumerate(values):
            if not across:
                rows.append((name, label, [cell((place, number))]))
            elif place:
                rows.append((name, label, [cell(column, (place, number)) for column in across]))
    findings = [
        (heading(finding), finding.report, numbers.get(id(finding.report))) for finding in hunt.findings
    ]
    return {"hunt": hunt, "columns": names[:-1], "rows": rows, "findings": findings}
