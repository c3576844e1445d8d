"""Fill a folder with a golden, as each rank carries it out. Rank 0 writes."""

import copy
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from gradsnap.calibrate.calibration import Calibration
from gradsnap.calibrate.routing_noise import unexercised_experts
from gradsnap.calibrate.split_dependence import find_dependence
from gradsnap.environment import describe_environment
from gradsnap.errors import InputError
from gradsnap.golden.manifest import MANIFEST_NAME, Manifest, dump_manifest
from gradsnap.golden.reader import Reader
from gradsnap.golden.unexercised import unexercised_parameters, zero_gradient_warnings
from gradsnap.golden.writer import Writer
from gradsnap.launch import collective
from gradsnap.precision import FP64, PRECISIONS, Precision
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.fitting import elements_block_by_block, runs_block_by_block, total_memory
from gradsnap.sources.builtin.matrix import CHOICES, RunSpec, split_list
from gradsnap.sources.builtin.memory import release_model
from gradsnap.sources.builtin.optimizers import code_of
from gradsnap.sources.builtin.recording.inheriting import provenance
from gradsnap.sources.builtin.recording.inputs import write_inputs
from gradsnap.sources.builtin.recording.reference import write_truth
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.builtin.registry import BACKEND_NAMES, backend_named
from gradsnap.sources.builtin.tasks.task import Task, open_task
from gradsnap.sources.builtin.verify_run import current_device

_NO_FP64 = ("flash", "cudnn", "efficient")  # pinned kernels


def record_into(request: Request, folder: Path, device_type: str, progress: Callable[[str], None]) -> None:
    device = current_device(device_type)
    progress("Loading the model and the data")
    inputs = collective.on_first(lambda: write_inputs(request, folder))
    release_model(inputs)
    backend = request.backend or inputs.task.default_backend
    run = RunSpec(str(folder), request.strategy, request.nproc, backend, device=device_type)
    accumulate = inputs.task.split // request.nproc
    run = dataclasses.replace(run, accumulate=accumulate, trust_remote_code=request.trust_remote_code)
    run = dataclasses.replace(run, optimizer=code_of(request.optimizer.get("name")))
    task = open_task(Reader(folder, inputs), request.case, request.trust_remote_code)
    if runs_block_by_block(
        task, dataclasses.replace(run, block_by_block=request.block_by_block), PRECISIONS["fp32"], device
    ):
        run = dataclasses.replace(run, block_by_block=True)
    manifest = _record_truth(request, task, run, device, progress)
    if not any(manifest.tensors[key].norm for key in manifest.keys("grad")):
        raise InputError(
            "Every gradient is zero or absent, so nothing could be checked. Check the loss and the data."
        )

    task.reader = Reader(folder, manifest)
    calibration = Calibration(task, run, device)
    dtypes = [*split_list("dtype", request.calibrate or CHOICES["dtype"]), request.dtype or "fp32"]
    noise = calibration.measure(dtypes, progress)
    manifest = collective.on_first(lambda: calibration.table.write(folder, noise))
    task.reader = Reader(folder, manifest)
    release_model(manifest)
    progress("Trying another split of the rows")
    find_dependence(task, run, device)
    release_model(manifest)
    manifest.warnings += zero_gradient_warnings(manifest)
    manifest.unexercised[:0] = [*unexercised_parameters(manifest), *unexercised_experts(task.reader)]
    collective.on_first(lambda: _write_manifest(folder, manifest, request.link_weights))


def _record_truth(
    request: Request, task: Task, run: RunSpec, device: torch.device, progress: Callable[[str], None]
) -> Manifest:
    folder, inputs, warnings = task.reader.folder, task.reader.manifest, []
    existing = set(os.listdir(folder))
    for precision in _precisions(request, task, run, device):
        progress(f"Computing the step in {precision.name}{', block by block' * run.block_by_block}")
        release_model(inputs)
        manifest = copy.deepcopy(inputs)
        task.reader = Reader(folder, manifest)
        context = Context(dataclasses.replace(run, dtype=precision.name), precision, task.reader, device)
        try:
            kernel = write_truth(task, context, Writer(folder, manifest))
            break
        except (RuntimeError, NotImplementedError, InputError) as error:
            # fp64's mask value is infinite in a model's fp32 parts.
            is_input = isinstance(error, InputError) and "not finite" not in str(error)
            if precision is not FP64 or run.nproc > 1 or is_input:
                raise
            warnings.append(
                f"Recorded in fp32, since fp64 failed: {str(error).splitlines()[0].split('. Check')[0]}"
            )
        del context
        for name in set(os.listdir(folder)) - existing:
            (folder / name).unlink()
    manifest.warnings += warnings
    manifest.environment = describe_environment(device.type)
    manifest.reference = {
        "backend": run.backend if run.backend in BACKEND_NAMES else "custom",  # a golden never names code
        "kernel": kernel,
        "dtype": precision.name,
        "device": device.type,
        "strategy": run.strategy,
        "nproc": run.nproc,
        **({"block_by_block": True} if run.block_by_block else {}),
        "seed": request.seed,
        "overrides": request.overrides,
        "data": request.data and Path(request.data).name,
        "date": time.strftime("%Y-%m-%d", time.gmtime()),
    } | provenance(request)
    return collective.on_first(lambda: manifest)


def _precisions(request: Request, task: Task, run: RunSpec, device: torch.device) -> list[Precision]:
    if request.dtype:
        return [PRECISIONS[request.dtype]]
    has_fp64 = "fp64" in backend_named(run.backend).supports and run.backend.partition(":")[2] not in _NO_FP64
    return [FP64] * (has_fp64 and _fits_in_fp64(task, run, device)) + [PRECISIONS["fp32"]]


def _fits_in_fp64(task: Task, run: RunSpec, device: torch.device) -> bool:
    manifest = task.reader.manifest
    elements = manifest.parameter_count() * (5 if manifest.optimizer else 2) + task.activation_elements()
    if run.block_by_block and (manifest.sketched or 8 * elements < total_memory(torch.device("cpu"))):
        elements = elements_block_by_block(task)
    cards = min(run.nproc, torch.cuda.device_count()) if device.type == "cuda" else 1
    return 8 * elements < 0.6 * total_memory(device) * cards


def _write_manifest(folder: Path, manifest: Manifest, link_weights: bool) -> None:
    for name in (name for name in manifest.files if link_weights and name.startswith("weights-")):
        manifest.files[name].linked = True
        (folder / name).unlink()
    (folder / MANIFEST_NAME).write_text(dump_manifest(manifest))


def record_on_rank(
    request: Request, folder: Path, device_type: str, progress: Callable[[str], None]
) -> OSError | None:
    """Returns a failure to write, which the caller, who knows the destination, puts into words."""
    try:
        record_into(request, folder, device_type, progress)
    except OSError as error:
        if error.filename and not str(error.filename).startswith(str(folder)):
            raise
        return error
    return None
