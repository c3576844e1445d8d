"""Make a run that resumes: two jobs, on ranks that share nothing but the checkpoint. Imports no torch."""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.manifest import Manifest
from gradsnap.launch.launcher import Launcher, outer_job
from gradsnap.precision import PRECISIONS
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.matrix import RunSpec, second_half

# Runs a function of sources/builtin/verify_run.py on that many ranks, with these arguments before the usual ones.
RunOnRanks = Callable[[str, int, tuple[Any, ...]], Any]


def check_resuming(run: RunSpec, manifest: Manifest) -> None:
    if run.resume_after is None:
        return
    if outer_job() is not None:
        raise InputError(
            "--resume-after ends its ranks and starts new ones. Run it outside torchrun and srun."
        )
    if manifest.optimizer is None or run.resume_after >= manifest.steps:
        raise InputError(
            f"--resume-after {run.resume_after} leaves no optimizer step of {run.golden} to check. Record it "
            f"with --steps {run.resume_after + 1} or more."
        )


def run_in_halves(run: RunSpec, ranks: Launcher, run_on_ranks: RunOnRanks) -> Report:
    after = second_half(run)
    if not PRECISIONS[run.dtype].has_master_weights:
        raise CouldNotRun(
            f"Without fp32 master weights only the first gradients count, and resuming comes later. Use "
            f"{run.dtype}-mixed."
        )
    with tempfile.TemporaryDirectory(prefix="checkpoint-") as scratch:
        first, saved = run_on_ranks("run_and_save", run.nproc, (Path(scratch),))
        if saved is None:
            note = "Nothing was saved: the steps before the checkpoint do not pass."
            return dataclasses.replace(first, notes=[*first.notes, note])
        ranks.release()
        second: Report = run_on_ranks("load_and_run", after.nproc, (Path(scratch), saved))
    if not second.tensors:  # it could not be judged, and the first half alone says nothing of resuming
        return second
    note = (
        f"Saved after step {run.resume_after} with {saved.format}, and resumed in {after.nproc} new "
        f"rank{'s' * (after.nproc > 1)} under {after.strategy}."
    )
    ties = [report.replayed_ties for report in (first, second) if report.replayed_ties is not None]
    kernels = {name for report in (first, second) for name in (report.kernel or "").split("+") if name}
    return dataclasses.replace(
        second,
        tensors=first.tensors + second.tensors,
        checks=first.checks + second.checks,
        notes=list(dict.fromkeys([note, *first.notes, *second.notes])),
        unexercised=list(dict.fromkeys(first.unexercised + second.unexercised)),
        # An override that matches nothing says so at its end.
        overrides=[min(pair, key=len) for pair in zip(first.overrides, second.overrides, strict=True)],
        detectable_scale_error=first.detectable_scale_error,
        replayed_ties=sum(ties) if ties else None,
        kernel="+".join(sorted(kernels)) or None,
    )
