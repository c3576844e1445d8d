"""Record one training step, then verify any parallel layout, kernel or container against it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradsnap.api.golden import Golden, load
    from gradsnap.api.recording import record
    from gradsnap.api.verifying import verify
    from gradsnap.errors import CouldNotRun, InputError, Mismatch
    from gradsnap.observe.snapshot.mapping import Mapping
    from gradsnap.reports.matrix import Reports
    from gradsnap.reports.report import Report
    from gradsnap.sources.builtin.context import Context
    from gradsnap.sources.builtin.tasks.case import Case

__all__ = [
    "Case", "Context", "CouldNotRun", "Golden", "InputError", "Mapping", "Mismatch", "Report", "Reports",
    "load", "record", "verify",
]  # fmt: skip

# Imported on first use, so that the command and the pytest plugin start without torch.
_HOMES = {
    "Case": "sources.builtin.tasks.case",
    "Context": "sources.builtin.context",
    "CouldNotRun": "errors",
    "Golden": "api.golden",
    "InputError": "errors",
    "Mapping": "observe.snapshot.mapping",
    "Mismatch": "errors",
    "Report": "reports.report",
    "Reports": "reports.matrix",
    "load": "api.golden",
    "record": "api.recording",
    "verify": "api.verifying",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradsnap' has no attribute '{name}'")
    return getattr(importlib.import_module(f"gradsnap.{_HOMES[name]}"), name)
