"""Progress and verdicts as they happen. Without a terminal, plain lines."""

import os
import time
from collections import Counter
from typing import Self

from rich.console import Console
from rich.status import Status
from rich.text import Text

from gradsnap.golden.summary import printable
from gradsnap.reports.matrix import numbered
from gradsnap.reports.report import Report, after_verdict, details

_STYLES = {"pass": "bold green", "fail": "bold red", "error": "bold magenta"}
_LOG_SECONDS = 60  # between lines of progress in a log, such as CI's


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Carry on in silence. rich would exit with 1, which says that something differs."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Terminal:
    def __init__(self, quiet: bool = False) -> None:
        # Soft wrapping keeps a command to rerun on one line, so that it can be copied.
        self._console = _Console(soft_wrap=True, highlight=False, quiet=quiet)
        self._log = _Console(soft_wrap=True, highlight=False, quiet=quiet, stderr=True)
        self._logged = time.monotonic()
        self._status: Status | None = None
        self._noted: set[str] = set()
        self._seen = Counter[str]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_progress()

    def progress(self, text: str) -> None:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._status = self._status or self._console.status("").__enter__()
            self._status.update(Text(printable(text)))
        elif time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            self._log.print(Text(printable(text)))

    def stop_progress(self) -> None:
        if self._status:
            self._status.stop()
            self._status = None

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))

    def note(self, text: str) -> None:
        self.say(f"note: {text}", "dim")

    def report(self, report: Report) -> None:
        report = numbered(report, self._seen)
        verdict = (f"{report.verdict.upper():<5}", _STYLES.get(report.verdict, "yellow"))
        self._console.print(Text.assemble(verdict, printable(f" {after_verdict(report)}")))
        for line in details(report, for_terminal=True):
            # A passing run takes one line, so what it shares with earlier ones is not repeated.
            if not (report.passed and line in self._noted):
                self.say(line, "bold" if line.startswith(("  where", "  cause")) else "")
            self._noted.add(line)
