"""Record a golden."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradsnap.api.settings import DEFAULT_TIMEOUT
from gradsnap.environment import choose_device, require_device
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.atomic import check_destination, publish, staging
from gradsnap.golden.changes import what_moved
from gradsnap.golden.keys import DETAILED_STEPS
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.parsing import read_manifest
from gradsnap.hub.uri import is_uri
from gradsnap.launch.launcher import launcher, outer_job
from gradsnap.launch.protocol import Job, Ranks
from gradsnap.observe.plan import Plan
from gradsnap.sources.builtin.data.pipes import readable_by_ranks
from gradsnap.sources.builtin.matrix import split_list
from gradsnap.sources.builtin.recording.inheriting import inherit
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.command.channel import LIFTED_MARK, LOWERED_MARK, plan_to_follow
from gradsnap.sources.command.command import Command

if TYPE_CHECKING:
    from gradsnap.api.golden import Golden
    from gradsnap.sources.builtin.tasks.case import CaseSource
    from gradsnap.sources.command.supervisor import Launch

PathLike = str | os.PathLike[str]
_COMMAND_STEPS = 10  # or as many as it makes


def record(
    out: PathLike,
    *,
    model: PathLike | None = None,
    case: "CaseSource | None" = None,
    from_golden: PathLike | None = None,
    force: bool = False,
    revision: str | None = None,
    overrides: dict[str, Any] | None = None,
    data: PathLike | None = None,
    rows: int | None = None,
    max_length: int | None = None,
    seed: int = 0,
    steps: int | None = None,
    optimizer: dict[str, Any] | None = None,
    backend: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    strategy: str = "single",
    nproc: int = 1,
    calibrate: str | Sequence[str] | None = None,
    link_weights: bool = False,
    trust_remote_code: bool = False,
    column: str | None = None,
    position_offset: int | None = None,
    shrink: bool = False,
    lora: int | None = None,
    command: str | Sequence[PathLike] | None = None,
    timeout: float | None = None,
    split: int | None = None,
    sketch: bool | None = None,
    block_by_block: bool = False,
) -> "Golden":
    """Record a golden in the folder `out`, as `snap record` does, and open it.

    `overrides` is `--set`, and `optimizer` holds any of `name`, `lr`, `weight_decay`, `clip`,
    `beta1`, `beta2`, `eps`, `schedule` and `warmup`. A `case` given as an object is recorded in this
    process. A `command` is a text for the shell, or a list of words.
    """
    from gradsnap.api.golden import load

    def text(path: PathLike | None) -> str | None:
        return None if path is None else os.fspath(path)

    request = Request(
        text(model), case, text(from_golden), revision, overrides or {}, text(data), rows, max_length, seed, steps,
        optimizer or {}, backend, dtype, device, strategy, nproc, calibrate, link_weights, trust_remote_code,
        column, position_offset, shrink, command, timeout, split, lora=lora, sketch=sketch,
        block_by_block=block_by_block,
    )  # fmt: skip
    record_golden(request, Path(out), force, lambda line: None)
    return load(out, case=case, trust_remote_code=trust_remote_code)


def record_golden(
    request: Request, out: Path, force: bool, progress: Callable[[str], None]
) -> tuple[Manifest, list[str]]:
    """The new manifest, and what moved if it replaced a golden."""
    if is_uri(str(out)):
        raise InputError("--out is a folder. Record there, then upload it with `snap push`.")
    if (outer_job() or {}).get("size", 1) > 1:
        raise InputError(
            "Recording starts its own ranks. Run it outside torchrun, with --strategy fsdp2 --nproc N."
        )
    check_destination(out, force)
    with staging(out) as folder, readable_by_ranks(request.data) as data:
        request = dataclasses.replace(inherit(request), data=data)
        if request.command is not None:
            _record_command(request, folder, progress)
        elif isinstance(request.case, str | None):
            with launcher() as ranks:
                device = choose_device(request.device, ranks.gpu_count())
                require_device(device, ranks.gpu_count())
                placement = Ranks(request.nproc, device, request.dtype == "tf32")
                function = "gradsnap.sources.builtin.recording.recorder:record_on_rank"
                job = Job(placement, function, (request, folder, device), reports_progress=True)
                if failure := ranks.run(job, progress):
                    raise failure
        else:
            _record_here(request, folder, progress)
        manifest = read_manifest(folder)
        moved = what_moved(out, manifest)
        publish(folder, out, force)
    return manifest, moved


def _record_command(request: Request, folder: Path, progress: Callable[[str], None]) -> None:
    from gradsnap.sources.command.supervisor import launch

    command, timeout = request.command, request.timeout or DEFAULT_TIMEOUT
    command = command if isinstance(command, Command) else Command(command)
    dtypes = split_list("dtype", request.calibrate) if request.calibrate else []
    plan = Plan(request.steps or _COMMAND_STEPS, full_precision=True, lifts=True, sketch=bool(request.sketch))
    while True:
        if plan.sketch and not plan.seeded:
            from gradsnap.sources.command.seeding import seeded_weights

            progress("Starting the command twice, to see which weights depend on the seed")
            plan = dataclasses.replace(plan, seeded=seeded_weights(command, plan, folder, timeout))
        progress("Running the command for its results")
        with launch(command, plan, folder, timeout) as running:
            # Imported while the command starts, for that takes as long.
            from gradsnap.calibrate.record import record as record_source
            from gradsnap.sources.command.recording import RecordedCommand
            from gradsnap.sources.command.reference import ReferenceResults

            running.wait(progress=progress)
            made = running.steps_made()
            if running.problem is not None and (
                request.steps or not (running.ended_early or made >= DETAILED_STEPS)
            ):
                plan = _another_try(plan, running)
                continue
            results = ReferenceResults(running, command.text)
            if running.problem is not None and not running.ended_early:
                results.manifest.warnings.append(f"Only {made} steps were recorded. {running.problem}")
            plan = dataclasses.replace(plan, steps=made)
            with RecordedCommand(command, plan, results, folder, timeout, dtypes, progress) as source:
                return record_source(source, progress)


def _another_try(plan: Plan, failed: "Launch") -> Plan:
    if again := plan_to_follow(plan, failed.folder):
        return again
    # Some kernels have no fp32, and a crash that we caused is not the script's.
    if plan.lifts and (failed.folder / LIFTED_MARK).exists():
        return dataclasses.replace(plan, lifts=False)
    if plan.full_precision and failed.crashed and (failed.folder / LOWERED_MARK).exists():
        return dataclasses.replace(plan, full_precision=False, lifts=False)
    raise CouldNotRun(failed.problem or "", failed.output)


def _record_here(request: Request, folder: Path, progress: Callable[[str], None]) -> None:
    import torch

    from gradsnap.launch.collective import world_size
    from gradsnap.sources.builtin.recording.recorder import record_into

    if request.nproc > 1 or request.strategy != "single" or world_size() > 1:
        raise InputError("Other processes cannot be given a Case object. Name it as 'FILE.py:NAME'.")
    gpus = torch.cuda.device_count()
    device = choose_device(request.device, gpus)
    require_device(device, gpus)
    with torch.random.fork_rng(devices=range(gpus if device == "cuda" else 0)), torch.enable_grad():
        record_into(request, folder, device, progress)
