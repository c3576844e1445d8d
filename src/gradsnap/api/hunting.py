"""Verify a command under combinations of its flags: `--vary`. Imports no torch."""

import dataclasses
import functools
import uuid
from collections import Counter
from typing import Any

from gradsnap.api.command_names import describe_command
from gradsnap.api.commands import NOT_LIFTED, plan_commands, run_commands
from gradsnap.api.expectations import causes_of
from gradsnap.api.reference_goldens import ReferenceGoldens
from gradsnap.api.settings import Matrix, Observer, Settings
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.summary import plural
from gradsnap.hunt.pairs import Combination, all_pairs, pairs_of
from gradsnap.hunt.pool import Pool
from gradsnap.hunt.search import ERROR, PASS, REJECTED, Culprit, Search
from gradsnap.hunt.variations import Variations
from gradsnap.reports.findings import Finding, Hunt, describe_values, heading
from gradsnap.reports.matrix import Reports, numbered
from gradsnap.reports.report import Report
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.supervisor import is_rejection

HUNT_OPTIONS = ("vary", "every")
# A combination may have several reports, as for two precisions. The first of these outcomes stands for it.
_OUTCOMES = ("fail", "unexpected_pass", ERROR, "xfail", REJECTED, PASS)


def check_hunt_options(options: dict[str, Any]) -> None:
    if options.get("every") and options.get("vary") is None:
        raise InputError("--every runs every combination of the values of --vary. Give some, or drop it.")
    if options.get("vary") is not None and options.get("command") is None:
        raise InputError("--vary is for a command. Give one after --, with a {NAME} for each name.")


class Hunter:
    """Bad input is refused when it is made. With `references`, it records the goldens too."""

    def __init__(
        self, matrix: Matrix, settings: Settings, references: ReferenceGoldens | None = None
    ) -> None:
        self._matrix, self._settings, self._references = matrix, settings, references
        given = {name: matrix.options.get(name) for name in ("command", "resume")}
        self._commands = {
            name: words if isinstance(words, Command) else Command(words)
            for name, words in given.items()
            if words is not None
        }
        templates = list(self._commands.values())
        if references:
            templates.append(references.command)
        self._variations = Variations(matrix.options["vary"], templates)
        self._search = Search(self._variations.sizes, bool(matrix.options.get("every")))
        self._reports: dict[Combination, list[Report]] = {}
        self._ids = Counter[str]()
        if references:
            references.check_folders(self._variations)
        else:
            plan_commands([self._matrix_of(self._search.baseline, matrix.golden)], settings)

    def run(self, observer: Observer, ids: Counter[str]) -> None:
        """`ids` counts the names that reports have so far."""
        self._ids = ids
        with Pool(_troubles, observer.on_note) as pool:
            while True:
                self._start_more(pool, observer)
                if not pool.unfinished:
                    return
                observer.on_start(self._progress(pool.unfinished))
                self._record(*pool.wait(), observer)

    def _start_more(self, pool: Pool, observer: Observer) -> None:
        while pool.has_room() and (combination := self._search.choose(pool.unfinished)):
            golden = self._matrix.golden
            if self._references:
                if pool.unfinished and not self._references.is_recorded(self._variations, combination):
                    return  # nothing may run beside a recording
                try:
                    golden = self._references.golden(self._variations, combination, observer)
                except (CouldNotRun, InputError) as error:
                    if isinstance(error, InputError) and not self._reports:
                        raise
                    reason = f"{error}\nThat was the reference, so there is no golden for these values."
                    self._record(combination, CouldNotRun(reason, getattr(error, "output", "")), observer)
                    continue
            planned = plan_commands([self._matrix_of(combination, golden)], self._settings)
            pool.start(combination, functools.partial(_verify, planned, self._settings))

    def _matrix_of(self, combination: Combination, golden: str) -> Matrix:
        options = {name: value for name, value in self._matrix.options.items() if name not in HUNT_OPTIONS}
        options |= {name: self._variations.fill(each, combination) for name, each in self._commands.items()}
        chosen = self._variations.chosen(combination)
        expected = [entry.given_values(chosen) for entry in self._matrix.expected_failures]
        return dataclasses.replace(self._matrix, golden=golden, options=options, expected_failures=expected)

    def _record(self, combination: Combination, result: list[Report] | Exception, observer: Observer) -> None:
        if isinstance(result, CouldNotRun):
            matrix = self._matrix_of(combination, self._matrix.golden)
            fields = describe_command(
                matrix, matrix.options["command"], None, False, matrix.options.get("resume")
            )
            result = [Report(reason=str(result), output=result.output, **fields)]
        elif isinstance(result, Exception):
            raise result
        reports = []
        for report in result:
            report.options["vary"] = _named(self._variations.public, combination, with_baseline=True)
            if report.verdict == "error" and is_rejection(report.reason or "", report.output):
                report.verdict = REJECTED
            if self._references:
                report = self._references.renamed(report, self._variations, combination)
            reports.append(numbered(report, self._ids))
        self._reports[combination] = reports
        self._search.record(combination, _outcome(self._main_report(combination)))
        for report in reports:
            observer.on_combination(report, describe_values(_named(self._variations.shown, combination)))

    def _main_report(self, combination: Combination) -> Report:
        return min(self._reports[combination], key=lambda report: _OUTCOMES.index(_outcome(report)))

    def _progress(self, running: list[Combination]) -> str:
        hunt = self._hunt()
        names = "; ".join(describe_values(_named(self._variations.shown, each)) for each in running)
        counts = f"{len(self._reports)} tried, {hunt.coverage()}, {plural(len(hunt.findings), 'finding')}"
        return f"[{counts}] {names}"

    def reports(self) -> Reports:
        """Of the runs that have finished."""
        hunt = self._hunt()
        made = [report for reports in self._reports.values() for report in reports]
        return Reports(made, map(heading, hunt.obstacles), [hunt])

    def _hunt(self) -> Hunt:
        pairs: dict[Any, Report | None] = dict.fromkeys(all_pairs(self._variations.sizes))
        # The last one stays: a pass if there is one, and otherwise the run with the fewest changes.
        for combination in sorted(self._reports, key=lambda c: (self._main_report(c).passed, c.count(0))):
            pairs |= dict.fromkeys(pairs_of(combination), self._main_report(combination))
        found = list(map(self._finding, self._search.culprits))
        findings = [finding for finding in found if finding.report.verdict == "fail"]
        obstacles = [finding for finding in found if finding.report.verdict in (REJECTED, ERROR)]
        golden = self._references.name if self._references else self._matrix.golden
        return Hunt(golden, self._variations.public, pairs, findings, obstacles)

    def _finding(self, culprit: Culprit) -> Finding:
        def causes(combination: Combination) -> set[str]:
            return causes_of(self._main_report(combination))

        alike = [other for other in self._search.culprits if other.outcome == culprit.outcome]
        others: set[str] = set()
        for combination, outcome in self._search.outcomes.items():
            if outcome == culprit.outcome and [c for c in alike if c.explains(combination)] == [culprit]:
                others |= causes(combination) - causes(culprit.combination) - {"unknown"}
        return Finding(
            _named(self._variations.public, culprit.combination),
            self._main_report(culprit.combination),
            not culprit.untried,
            sorted(others),
            _named(self._variations.shown, culprit.combination),
        )


def _named(
    labels: dict[str, list[str]], combination: Combination, with_baseline: bool = False
) -> dict[str, str]:
    named = zip(labels.items(), combination, strict=True)
    return {name: values[number] for (name, values), number in named if number or with_baseline}


def _outcome(report: Report) -> str:
    is_stale = any(cause.cause == "unexpected_pass" for cause in report.diagnosis)
    return "unexpected_pass" if is_stale else report.verdict


def _troubles(result: list[Report] | Exception) -> set[str]:
    """An error is this run's own. That a script cannot be lifted to fp32 is believed once it was seen alone."""
    if isinstance(result, Exception):
        return {uuid.uuid4().hex}
    errors = {uuid.uuid4().hex for report in result if report.verdict == "error"}
    return errors | {line for report in result for line in report.unexercised if line.startswith(NOT_LIFTED)}


def _verify(planned: list[Any], settings: Settings) -> list[Report]:
    return run_commands(planned, settings, Observer())
