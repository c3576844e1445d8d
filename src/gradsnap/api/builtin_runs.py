"""Plan and make the runs that replay a golden on our own ranks. Imports no torch."""

import dataclasses
import functools
import re
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradsnap.api.expectations import apply_expectations
from gradsnap.api.settings import Matrix, Observer, Settings
from gradsnap.environment import choose_device, require_device
from gradsnap.errors import CouldNotRun, InputError, Unavailable
from gradsnap.golden.manifest import MANIFEST_NAME, Manifest
from gradsnap.golden.optimizers import CUSTOM, code_of
from gradsnap.golden.task_kinds import TASKS
from gradsnap.hub.locate import locate
from gradsnap.judge.rules import Rule
from gradsnap.launch.launcher import Launcher, launcher, outer_job
from gradsnap.launch.protocol import Job, Ranks
from gradsnap.precision import PRECISIONS
from gradsnap.reports.matrix import LeftOut
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.matrix import (
    RunSpec,
    check_options,
    describe_run,
    expand,
    parse_strategy,
    run_id,
    second_half,
)
from gradsnap.sources.builtin.registry import BACKEND_NAMES, LAYOUTS, STRATEGIES, is_plugged_over
from gradsnap.sources.builtin.tasks.huggingface.config import refuse_code

_WITHOUT_DROPOUT_RUN: dict[str, Callable[[RunSpec, Manifest], bool]] = {
    "its model has none": lambda run, manifest: not manifest.task.dropout,
    "compiled code cannot be watched. Drop --compile": lambda run, manifest: run.compile,
}


@dataclass
class _Planned:
    run: RunSpec
    matrix: Matrix
    folder: Path
    manifest: Manifest

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.run.nproc, self.run.device, self.run.dtype == "tf32")


def make_runs(planned: list[_Planned], settings: Settings, observer: Observer) -> list[Report]:
    with launcher() as ranks:
        observer.on_start("Importing torch and transformers")
        gpus = ranks.gpu_count()
        if gpus < settings.require_gpus:
            where = " in the whole job" if outer_job() else ""
            raise CouldNotRun(
                f"--require-gpus is {settings.require_gpus}, and torch sees {gpus}{where}. Run `snap doctor`."
            )
        for item in planned:
            device = choose_device(item.matrix.options.get("device"), gpus)
            item.run = dataclasses.replace(item.run, device=device)
        reports: dict[int, Report] = {}
        refusals: dict[int, InputError] = {}
        order = list(dict.fromkeys(item.ranks for item in planned))
        # Runs that can share ranks go together.
        for index, item in sorted(enumerate(planned), key=lambda pair: order.index(pair[1].ranks)):
            observer.on_start(f"[{len(reports) + 1}/{len(planned)}] {run_id(item.run)}")
            try:
                reports[index] = _execute(item, ranks, settings)
            except InputError as error:
                refusals[index] = error
                reports[index] = Report(verdict="error", reason=str(error), **_fields(item))
            else:
                observer.on_report(reports[index])
    # Bad input that only a rank can find costs its own runs. It is the command's answer if it spared none.
    if len(refusals) == len(planned):
        raise next(iter(refusals.values()))
    for index in refusals:
        observer.on_report(reports[index])
    return [reports[index] for index in range(len(planned))]


def plan_runs(matrices: list[Matrix], observer: Observer) -> tuple[list[_Planned], list[str]]:
    """Everything that can be refused before a rank starts is refused here. Also returns what was left out."""
    planned, notes, locate_once = [], [], functools.cache(_locate_on_every_rank)
    world_size = (outer_job() or {}).get("size")
    for matrix in matrices:
        folder, manifest = locate_once(matrix.golden)
        options = matrix.options
        options = options | {"optimizer": _own_optimizer(options.get("optimizer"), matrix.golden, manifest)}
        if world_size and not options.get("nproc"):
            options = options | {"nproc": world_size}
        runs, left_out = expand(matrix.golden, manifest.task.default_backend, options)
        if world_size and (other := [run for run in runs if run.nproc != world_size]):
            why = f"this job has {world_size} ranks, and they need another count"
            left_out.append(LeftOut(f"Left out {len(other)} runs: {why}."))
            runs = [run for run in runs if run.nproc == world_size]
        for why, concerns in _WITHOUT_DROPOUT_RUN.items():
            if any(run.dropout and concerns(run, manifest) for run in runs):
                left_out.append(LeftOut(f"Left out the run of {matrix.golden} with dropout: {why}."))
                runs = [run for run in runs if not (run.dropout and concerns(run, manifest))]
        notes += left_out
        for run in runs:
            _check_fit(run, matrix.rule, folder, manifest)
            planned.append(_Planned(run, matrix, folder, manifest))
    if not planned:
        raise InputError(
            f"No run is left to make. {' '.join(dict.fromkeys(notes))} Change --strategy or --nproc."
        )
    for note in dict.fromkeys(notes):
        observer.on_note(note)
    return planned, [note for note in dict.fromkeys(notes) if isinstance(note, LeftOut)]


def _locate_on_every_rank(golden: str) -> tuple[Path, Manifest]:
    if (job := outer_job()) is None:
        return locate(golden)
    from gradsnap.launch import collective
    from gradsnap.launch.copies import require_same_golden

    def locate_here() -> tuple[Path, Manifest]:
        try:
            return locate(golden)
        except InputError as error:
            raise InputError(f"Rank {job['rank']} on {socket.gethostname()}: {error}") from None

    with launcher():
        folder, manifest = collective.fail_together(locate_here)
        require_same_golden(golden, manifest.digest, manifest.reference.get("date"))
    return folder, manifest


def _own_optimizer(given: Any, golden: str, manifest: Manifest) -> str | None:
    """The code to build it with, in place of the golden's. A built-in one may be named too, if it is the golden's."""
    check_options({"optimizer": given})
    recorded = manifest.optimizer.name if manifest.optimizer else "no optimizer"
    if given not in (None, recorded) and not (code_of(given) and manifest.optimizer):
        raise InputError(f"{golden} was recorded with {recorded}, not {given}. Drop --optimizer.")
    if given is None and recorded == CUSTOM and not TASKS[manifest.task.kind].from_case:
        raise InputError(
            f"{golden} was recorded with your own optimizer, and a golden never names code to run. Add "
            "--optimizer FILE.py:NAME."
        )
    return code_of(given)


def _check_fit(run: RunSpec, rule: Rule, folder: Path, manifest: Manifest) -> None:
    refuse_code(manifest.task.config or {}, str(folder / MANIFEST_NAME), run.trust_remote_code)
    if not isinstance(run.case, str | None):
        raise InputError("Other processes cannot be given a Case object. Name it as 'FILE.py:NAME'.")
    if manifest.command is not None:
        raise InputError(
            f"{run.golden} was recorded from a command, and a golden never runs one. Give the command to check: "
            f"snap verify {run.golden} -- COMMAND"
        )
    if run.resume_after and outer_job() is not None:
        raise InputError(
            "--resume-after ends its ranks and starts new ones. Run it outside torchrun and srun."
        )
    if run.resume_after and (manifest.optimizer is None or run.resume_after >= manifest.steps):
        raise InputError(
            f"--resume-after {run.resume_after} leaves no optimizer step of {run.golden} to check. Record it "
            f"with --steps {run.resume_after + 1} or more."
        )
    kind = TASKS[manifest.task.kind]
    if run.case and not kind.from_case:
        raise InputError(f"{run.golden} was not recorded from a case. Drop --case.")
    if kind.from_case and not run.case:
        raise InputError(
            f"{run.golden} was recorded from a case, and a golden never names code to run. Add --case FILE.py:NAME."
        )
    if kind.from_case and run.layout != "padded":
        raise InputError(f"Layouts are for language models, and {run.golden} is a case. Drop --layout.")
    if rule.elementwise is None and PRECISIONS[run.dtype].noise not in manifest.noise:
        raise InputError(
            f"{run.golden} has no noise measured for {run.dtype}. Record it again with --from, and with "
            f"{run.dtype} in --calibrate. `snap show` says if the step cannot run in it."
        )


def _fields(item: _Planned) -> dict[str, Any]:
    rule = item.matrix.rule
    return describe_run(item.run, [*rule.flags(), *item.matrix.rerun_flags]) | {"rule": rule.name}


def _execute(item: _Planned, ranks: Launcher, settings: Settings) -> Report:
    run, rule, fields = item.run, item.matrix.rule, _fields(item)
    name = re.sub(r"[^\w.=+-]+", "_", run_id(run)).strip("._")[-200:]
    save = settings.save and settings.save / f"{name}.safetensors"
    arguments = (run, item.folder, item.manifest.digest, fields, rule, save)

    def run_on_ranks(function: str, count: int, *more: Any) -> Any:
        placement = dataclasses.replace(item.ranks, count=count)
        code = f"gradsnap.sources.builtin.verify_run:{function}"
        return ranks.run(Job(placement, code, (arguments, *more), settings.timeout), print)

    try:
        require_device(run.device, ranks.gpu_count())
        if run.resume_after:
            report = _save_and_resume(run, ranks, run_on_ranks)
        else:
            report = run_on_ranks("dropout_run" if run.dropout else "verify_run", run.nproc)
    except CouldNotRun as error:
        skipped = isinstance(error, Unavailable) and settings.allow_skip
        report = Report(verdict="skip" if skipped else "error", reason=str(error), **fields)
    finally:
        if _runs_foreign_code(run):
            ranks.release()  # it may have changed anything
    if (
        rule.elementwise
        and not run.dropout
        and (recorded := item.manifest.reference.get("dtype")) != run.dtype
    ):
        note = f"The {rule.name} rule is meant for a golden recorded in {run.dtype}, not {recorded}."
        report = dataclasses.replace(report, notes=[*report.notes, note])
    return apply_expectations(report, item.matrix.expected_failures)


def _save_and_resume(run: RunSpec, ranks: Launcher, run_on_ranks: Callable[..., Any]) -> Report:
    """Two jobs, on ranks that share nothing but the checkpoint."""
    if not PRECISIONS[run.dtype].has_master_weights:
        raise CouldNotRun(
            f"Without fp32 master weights only the first gradients count, and resuming comes later. Use "
            f"{run.dtype}-mixed."
        )
    with tempfile.TemporaryDirectory(prefix="checkpoint-") as scratch:
        if (failure := run_on_ranks("run_and_save", run.nproc, Path(scratch))) is not None:
            return failure
        ranks.release()
        return run_on_ranks("load_and_run", second_half(run).nproc, Path(scratch))


def _runs_foreign_code(run: RunSpec) -> bool:
    names = [*parse_strategy(run.strategy), run.backend, run.layout, *filter(None, [run.case, run.optimizer])]
    names += parse_strategy(run.resume_strategy or run.strategy)
    built_in = (*STRATEGIES, *BACKEND_NAMES, *LAYOUTS)
    return run.trust_remote_code or any(
        is_plugged_over(name) or (name not in built_in and not name.startswith("gradsnap.")) for name in names
    )
