"""Send a command's reports everywhere that they were asked for."""

import dataclasses
import importlib
import os
from pathlib import Path

from gradsnap.errors import InputError
from gradsnap.launch.launcher import outer_job
from gradsnap.reports import github
from gradsnap.reports.findings import heading
from gradsnap.reports.matrix import exit_code, hunts, tally
from gradsnap.reports.report import Report, details, summary
from gradsnap.reports.terminal import Terminal


class Output(Terminal):
    """`files` maps a format to a path. In a torchrun or Slurm job, only rank 0 says or writes anything."""

    def __init__(self, files: dict[str, Path]) -> None:
        self._reports_here = (outer_job() or {}).get("rank", 0) == 0
        self._files = files if self._reports_here else {}
        super().__init__(quiet=not self._reports_here)
        for name, path in self._files.items():  # now, and not after an hour of runs
            existing = next(folder for folder in path.absolute().parents if folder.exists())
            if not existing.is_dir() or not os.access(existing, os.W_OK):
                raise InputError(
                    f"Cannot write {path}: {existing} is not a writable folder. Give --{name} another path."
                )
            if path.is_file():  # an old pass must not outlive a command that stops early
                path.unlink()

    def combination(self, report: Report, values: str) -> None:
        """One line for a run that did not pass, since its finding gives the rest, once."""
        if report.passed:
            self.report(dataclasses.replace(report, id=values))
        else:
            self.report(Report(values, report.golden, report.verdict, reason=summary(report)))

    def _say_findings(self, reports: list[Report]) -> None:
        for hunt in hunts(reports):
            for finding in [*hunt.obstacles, *hunt.findings]:
                self.say("")
                self.say(
                    heading(finding, for_terminal=True), "bold red" if finding in hunt.findings else "bold"
                )
                for line in details(finding.report, for_terminal=True):
                    self.say(line, "bold" if line.startswith("  cause") else "")
            self.say("")
            self.say(f"{hunt.golden}: {hunt.coverage()}")

    def finish(self, reports: list[Report]) -> int:
        """Returns the exit code."""
        self.stop_progress()
        self._say_findings(reports)
        code = exit_code(reports)
        self.say(tally(reports), "bold red" if code else "bold green")
        for name, path in self._files.items():
            text = importlib.import_module(f"gradsnap.reports.{name}_report").render(reports)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            except OSError as error:
                raise InputError(
                    f"Cannot write {path}: {error.strerror}. Give --{name} another path."
                ) from None
        if self._reports_here:
            github.publish(reports)
        return code
