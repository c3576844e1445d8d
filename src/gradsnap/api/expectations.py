"""Failures that a project knows about. One that starts to pass becomes a failure."""

import fnmatch
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from gradsnap.diagnosis.cause import Cause
from gradsnap.environment import package_version
from gradsnap.errors import InputError
from gradsnap.golden.keys import parse_key
from gradsnap.reports.report import Report, failures
from gradsnap.sources.builtin.matrix import RunSpec

_OF_GRADIENTS = {"forward", "loss", "normalisation", "accumulation", "backward", "scale", "region"}


@dataclass(frozen=True)
class ExpectedFailure:
    reason: str
    runs: dict[str, list[Any]] = field(default_factory=dict)  # for some of a run's fields, the values meant
    gpu_architecture: str | None = None  # a glob, such as sm_9*
    packages: Sequence[str] = ()  # requirements, such as transformer-engine<2.14
    vary: dict[str, list[str]] = field(default_factory=dict)  # for some names of --vary, the values meant
    causes: Sequence[str] = ()  # those that it forgives. With none, it forgives all

    def given_values(self, chosen: dict[str, list[str]]) -> "ExpectedFailure":
        """For a run in which each name has these words. Only the conditions that those do not meet are left."""
        unmet = {
            name: values
            for name, values in self.vary.items()
            if chosen.get(name) not in [shlex.split(value) for value in values]
        }
        return replace(self, vary=unmet)

    def applies(self, report: Report) -> bool:
        # A report lists only the options that are not at their default.
        fields = vars(RunSpec(report.golden)) | vars(report) | report.options
        return (
            not self.vary
            and all(fields.get(name) in values for name, values in self.runs.items())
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
    matches = [entry for entry in expected if entry.applies(report)]
    if matches and report.verdict == "fail":
        return _forgive(report, matches)
    if matches and report.verdict == "pass":
        cause = Cause("unexpected_pass", "remove its [[xfail]] entry from the config")
        reason = f"expected to fail ({matches[0].reason}), but it passes"
        return replace(report, verdict="fail", reason=reason, diagnosis=[cause])
    return report


def _forgive(report: Report, matches: list[ExpectedFailure]) -> Report:
    """Unless it has a cause that none of the entries names."""
    found = causes_of(report)
    named = {cause for entry in matches for cause in entry.causes}
    if found <= named or any(not entry.causes for entry in matches):
        entry = next(entry for entry in matches if not entry.causes or found & set(entry.causes))
        return replace(report, verdict="xfail", reason=f"expected to fail: {entry.reason}")
    note = f"[[xfail]] forgives the cause {', '.join(sorted(named))}, and not {', '.join(sorted(found - named))}."
    return replace(report, notes=[*report.notes, note])


def causes_of(report: Report) -> set[str]:
    """A diagnosis gives the earliest cause. This adds the later faults that it cannot explain."""
    causes = {cause.cause for cause in report.diagnosis} or {"unknown"}
    # A command's optimizer is given the gradients that the reference's had, so its own cannot spoil the updates.
    is_independent = "command" in report.options and causes <= _OF_GRADIENTS
    for tensor in failures(report):
        kind = parse_key(tensor.name).kind
        if kind == "setting" and tensor.worst:
            causes.add(tensor.worst.name)
        elif kind == "update" and is_independent:
            causes.add("optimizer")
    return causes
