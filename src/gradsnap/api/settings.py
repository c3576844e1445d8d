"""What a verification is asked to do, and whom it tells. Imports no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradsnap.judge.rules import Rule
from gradsnap.reports.matrix import Reports
from gradsnap.reports.report import Report

if TYPE_CHECKING:  # `snap --help` imports this module, and needs no `packaging`
    from gradsnap.api.expectations import ExpectedFailure

DEFAULT_TIMEOUT = 600.0


@dataclass
class Matrix:
    golden: str
    options: dict[str, Any]
    rule: Rule = field(default_factory=Rule)
    expected_failures: "Sequence[ExpectedFailure]" = ()
    rerun_flags: Sequence[str] = ()


@dataclass
class Settings:
    timeout: float = DEFAULT_TIMEOUT
    allow_skip: bool = False
    require_gpus: int = 0
    save: Path | None = None


@dataclass
class Observer:
    on_note: Callable[[str], None] = lambda note: None
    on_start: Callable[[str], None] = lambda text: None
    on_report: Callable[[Report], None] = lambda report: None
    on_combination: Callable[[Report, str], None] = lambda report, values: None  # in its place, under --vary
    on_interrupt: Callable[[Reports], object] = lambda finished: None  # under --vary
