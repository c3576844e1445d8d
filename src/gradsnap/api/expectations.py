"""Failures that a project knows about. One that starts to pass becomes a failure."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from gradsnap.diagnosis.cause import Cause
from gradsnap.environment import package_version
from gradsnap.errors import InputError
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.matrix import RunSpec


@dataclass(frozen=True)
class ExpectedFailure:
    reason: str
    runs: dict[str, list[Any]] = field(default_factory=dict)  # for some of a run's fields, the values meant
    gpu_architecture: str | None = None  # a glob, such as sm_9*
    packages: Sequence[str] = ()  # requirements, such as transformer-engine<2.14

    def applies(self, report: Report) -> bool:
        # A report lists only the options that are not at their default.
        fields = vars(RunSpec(report.golden)) | vars(report) | report.options
        return (
            all(fields.get(name) in values for name, values in self.runs.items())
            and (self.gpu_architecture is None or _ran_on(report, self.gpu_architecture))
            and all(map(_is_installed, map(Requirement, self.packages)))
        )


def check_conditions(gpu_architecture: str | None, packages: Sequence[str]) -> None:
    """Refuse a condition that could never hold, or of which a part would be ignored."""
    if gpu_architecture is not None and not re.match(r"sm_|\*", gpu_architecture):
        raise InputError(f"'{gpu_architecture}' is not a GPU architecture such as 'sm_90' or 'sm_1??'.")
    for text in packages:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            requirement = None
        if requirement is None or requirement.marker or requirement.url:
            raise InputError(f"'{text}' is not a package and its versions, such as 'torch<2.14'.")


def _ran_on(report: Report, pattern: str) -> bool:
    architecture = report.environment.get("gpu_architecture")  # a CPU has none, so not even * matches
    return architecture is not None and fnmatch.fnmatchcase(architecture, pattern)


def _is_installed(requirement: Requirement) -> bool:
    version = package_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def apply_expectations(report: Report, expected: Sequence[ExpectedFailure]) -> Report:
    """Only a run that differs is forgiven. One that could not run still compared nothing."""
    match = next((entry for entry in expected if entry.applies(report)), None)
    if match is not None and report.verdict == "fail":
        return replace(report, verdict="xfail", reason=f"expected to fail: {match.reason}")
    if match is not None and report.verdict == "pass":
        cause = Cause("unexpected_pass", "remove its [[xfail]] entry from the config")
        reason = f"expected to fail ({match.reason}), but it passes"
        return replace(report, verdict="fail", reason=reason, diagnosis=[cause])
    return report
