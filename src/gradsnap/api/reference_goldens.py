"""The goldens of `snap check --vary`: one for each command that the values make of the reference."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gradsnap.api.recording import record_golden
from gradsnap.api.settings import Observer
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.atomic import check_destination
from gradsnap.hunt.pairs import Combination
from gradsnap.hunt.variations import Variations, names_in
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.command.command import Command


@dataclass
class ReferenceGoldens:
    """Each is recorded when it is first needed. The baseline's is in `folder`, and the others beside that."""

    request: Request
    folder: Path
    force: bool
    # If the goldens will be gone: the command line that repeats a combination.
    rerun: Callable[[Variations, Combination], str] | None
    _recorded: dict[Path, Exception | None] = field(default_factory=dict)

    @property
    def command(self) -> Command:
        return Command(self.request.command)

    @property
    def name(self) -> str:
        return "reference" if self.rerun else str(self.folder)

    def _suffix(self, variations: Variations, combination: Combination) -> str:
        """By the values' numbers, since a value may be a secret."""
        named = zip(variations.values, combination, strict=True)
        return "".join(f"-{name}.{n + 1}" for name, n in named if n and name in names_in(self.command))

    def _place(self, variations: Variations, combination: Combination) -> Path:
        suffix = self._suffix(variations, combination)
        return Path(f"{self.folder.resolve() if self.folder.name in ('', '..') else self.folder}{suffix}")

    def check_folders(self, variations: Variations) -> None:
        named = zip(variations.values, variations.sizes, strict=True)
        numbers = [range(size if name in names_in(self.command) else 1) for name, size in named]
        for combination in itertools.product(*numbers):
            check_destination(self._place(variations, combination), self.force)

    def is_recorded(self, variations: Variations, combination: Combination) -> bool:
        return self._place(variations, combination) in self._recorded

    def golden(self, variations: Variations, combination: Combination, observer: Observer) -> str:
        place = self._place(variations, combination)
        if place not in self._recorded:
            request = dataclasses.replace(self.request, command=variations.fill(self.command, combination))
            try:
                manifest, _ = record_golden(request, place, self.force, observer.on_start)
            except (CouldNotRun, InputError) as error:
                self._recorded[place] = error
            else:
                self._recorded[place] = None
                for warning in manifest.warnings:
                    observer.on_note(warning)
        if (problem := self._recorded[place]) is not None:
            raise problem
        return str(place)

    def renamed(self, report: Report, variations: Variations, combination: Combination) -> Report:
        """So that it names no golden that is not there."""
        if self.rerun is None and self._recorded[self._place(variations, combination)] is None:
            return report
        name = self.name + self._suffix(variations, combination)
        rerun = self.rerun(variations, combination) if self.rerun else None
        return dataclasses.replace(
            report, id=report.id.replace(report.golden, name, 1), golden=name, rerun=rerun
        )
