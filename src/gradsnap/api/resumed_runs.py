"""Make a run that resumes: two jobs, on ranks that share nothing but the checkpoint. Imports no torch."""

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

# Runs a function of sources/builtin/verify_run.py on that many ranks, with these arguments after the usual ones.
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
        if (failure := run_on_ranks("run_and_save", run.nproc, (Path(scratch),))) is not None:
            return failure
        ranks.release()
        return run_on_ranks("load_and_run", after.nproc, (Path(scratch),))
