"""The JSON report."""

import dataclasses
import json
import math
from typing import Any

from gradsnap.reports.matrix import exit_code, left_out
from gradsnap.reports.report import Report, public_rerun

SCHEMA_VERSION = 1


def render(reports: list[Report]) -> str:
    runs = [_finite(_public_fields(report)) for report in reports]
    fields = {"schema_version": SCHEMA_VERSION, "exit_code": exit_code(reports), "runs": runs}
    return json.dumps(fields | {"left_out": left_out(reports)}) + "\n"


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
