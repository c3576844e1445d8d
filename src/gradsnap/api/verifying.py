"""Verify a matrix of runs against goldens. Imports no torch."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradsnap.api.builtin_runs import make_runs, plan_runs
from gradsnap.api.commands import COMMAND_OPTIONS, check_command_options, plan_commands, run_commands
from gradsnap.api.hunting import HUNT_OPTIONS, Hunter, check_hunt_options
from gradsnap.api.reference_goldens import ReferenceGoldens
from gradsnap.api.settings import DEFAULT_TIMEOUT, Matrix, Observer, Settings
from gradsnap.errors import require_choice
from gradsnap.judge.rules import Rule
from gradsnap.reports.matrix import Reports
from gradsnap.sources.builtin.matrix import AXES, SETTINGS

Axis = str | int | Sequence[str | int] | None


def verify(
    golden: str | os.PathLike[str],
    *,
    strategy: Axis = None,
    nproc: Axis = None,
    backend: Axis = None,
    dtype: Axis = None,
    layout: Axis = None,
    accumulate: Axis = None,
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
    strict: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    allow_skip: bool = False,
    require_gpus: int = 0,
    save: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Reports:
    """Replay `golden` on ranks started for it, as `snap verify` does, and return a report for each run.

    Each axis takes one value, a sequence or a comma list. `options` are the command's other flags,
    with underscores: `device`, `case`, `compile`, `fp8_recipe` and so on. Code is named as
    `FILE.py:NAME`, since it runs in other processes. With `command`, a text or a list of words, that
    command is watched and judged in place of a replay. `vary` maps each {NAME} in it to a list of values.
    """
    for name in options:
        require_choice("option", name, (*AXES, *SETTINGS, *COMMAND_OPTIONS, *HUNT_OPTIONS))
    axes = {"strategy": strategy, "nproc": nproc, "backend": backend, "dtype": dtype, "layout": layout}
    matrix = Matrix(
        os.fspath(golden), {**axes, "accumulate": accumulate, **options}, Rule(rtol, atol, exact, strict)
    )
    settings = Settings(timeout, allow_skip, require_gpus, None if save is None else Path(save))
    return verify_matrices([matrix], settings, Observer())


def verify_matrices(
    matrices: list[Matrix], settings: Settings, observer: Observer, references: ReferenceGoldens | None = None
) -> Reports:
    for matrix in matrices:
        check_verify_options(matrix.options)
    varied = [matrix for matrix in matrices if matrix.options.get("vary") is not None]
    hunters = [Hunter(matrix, settings, references) for matrix in varied]
    plain = [matrix for matrix in matrices if matrix not in varied]
    watched = [matrix for matrix in plain if matrix.options.get("command") is not None]
    replayed = [matrix for matrix in plain if matrix not in watched]
    commands = plan_commands(watched, settings)
    runs, left_out = plan_runs(replayed, observer) if replayed else ([], [])
    reports = make_runs(runs, settings, observer) if runs else []
    reports += run_commands(commands, settings, observer)
    made, ids = Reports(reports, left_out), Counter(report.id for report in reports)
    try:
        for hunter in hunters:
            hunter.run(observer, ids)
    except (KeyboardInterrupt, SystemExit) as stop:
        finished = _joined(made, hunters)
        finished.interrupt(stop.code if isinstance(stop, SystemExit) and isinstance(stop.code, int) else 130)
        observer.on_interrupt(finished)
        stop.add_note(str(finished))  # for a caller in Python, whose traceback shows it
        raise
    return _joined(made, hunters)


def check_verify_options(options: dict[str, Any]) -> None:
    check_hunt_options(options)
    check_command_options({name: value for name, value in options.items() if name not in HUNT_OPTIONS})


def _joined(made: Reports, hunters: list[Hunter]) -> Reports:
    parts = [made, *(hunter.reports() for hunter in hunters)]
    return Reports(
        (report for part in parts for report in part),
        (entry for part in parts for entry in part.left_out),
        (hunt for part in parts for hunt in part.hunts),
    )
