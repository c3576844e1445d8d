"""The JSON report."""

import dataclasses
import json
import math
from typing import Any

from gradsnap.reports.findings import Finding
from gradsnap.reports.matrix import exit_code, hunts, interrupted, left_out
from gradsnap.reports.report import Report, public_rerun

SCHEMA_VERSION = 1
_OF_A_FINDING = (
    "id",
    "golden",
    "rerun",
    "diagnosis",
    "first_step",
    "first_module",
    "location",
    "differences",
)


def render(reports: list[Report]) -> str:
    runs = [_finite(_public_fields(report)) for report in reports]
    code = interrupted(reports) or exit_code(reports)
    fields = {
        "schema_version": SCHEMA_VERSION,
        "exit_code": code,
        "runs": runs,
        "left_out": left_out(reports),
    }
    if hunts(reports):
        fields["findings"] = [_finding(finding) for hunt in hunts(reports) for finding in hunt.findings]
    return json.dumps(fields) + "\n"


def _finding(finding: Finding) -> dict[str, Any]:
    run = _finite(_public_fields(finding.report))
    fields = {"needs": finding.needs, "narrowed": finding.is_narrowed, "other_causes": finding.other_causes}
    return fields | {name: value for name, value in run.items() if name in _OF_A_FINDING}


def _public_fields(report: Report) -> dict[str, Any]:
    fields = dataclasses.asdict(report) | {"rerun": public_rerun(report)}
    del fields["output"]
    return fields


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
