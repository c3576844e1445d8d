"""Fill a folder with a golden, as each rank carries it out. Rank 0 writes."""

import copy
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from gradsnap.calibrate.calibration import Calibration
from gradsnap.calibrate.noise import Noise, NoiseTable
from gradsnap.calibrate.record import record
from gradsnap.calibrate.results import NotFinite
from gradsnap.environment import describe_environment
from gradsnap.golden.optimizers import code_of
from gradsnap.golden.reader import Reader
from gradsnap.golden.unexercised import zero_gradient_warnings
from gradsnap.golden.writer import Writer
from gradsnap.launch import collective
from gradsnap.observe.plan import Plan
from gradsnap.precision import FP64, PRECISIONS, Precision
from gradsnap.sources.builtin.fitting import elements_block_by_block, runs_block_by_block, total_memory
from gradsnap.sources.builtin.matrix import CHOICES, RunSpec, split_list
from gradsnap.sources.builtin.memory import release_model
from gradsnap.sources.builtin.recording.inheriting import provenance
from gradsnap.sources.builtin.recording.inputs import write_inputs
from gradsnap.sources.builtin.recording.reference import write_results
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.builtin.recording.split_dependence import find_dependence
from gradsnap.sources.builtin.recording.update_noise import with_small_updates
from gradsnap.sources.builtin.registry import BACKEND_NAMES, backend_named
from gradsnap.sources.builtin.source import OwnStep
from gradsnap.sources.builtin.tasks.task import Task, open_task

_NO_FP64 = ("flash", "cudnn", "efficient")  # pinned kernels


class RecordedStep(OwnStep):
    """Our own step, as the reference of a new golden."""

    is_cheap, finest = True, "fp32"

    def __init__(
        self, request: Request, folder: Path, device_type: str, progress: Callable[[str], None]
    ) -> None:
        progress("Loading the model and the data")
        inputs = collective.on_first(lambda: write_inputs(request, folder))
        release_model(inputs)
        backend = request.backend or inputs.task.default_backend
        spec = RunSpec(
            str(folder), request.strategy, request.nproc, backend, device=device_type,
            accumulate=inputs.task.split // request.nproc, trust_remote_code=request.trust_remote_code,
            optimizer=code_of(request.optimizer.get("name")), block_by_block=request.block_by_block,
        )  # fmt: skip
        super().__init__(open_task(Reader(folder, inputs), request.case, request.trust_remote_code), spec)
        in_blocks = runs_block_by_block(self.task, spec, PRECISIONS["fp32"], self.device)
        self.spec = dataclasses.replace(spec, block_by_block=in_blocks)
        self._request, self._progress, self.plan = request, progress, Plan(inputs.steps, str(folder))

    def write_reference(self) -> Reader:
        request, spec, task = self._request, self.spec, self.task
        folder, inputs, warnings = task.reader.folder, task.reader.manifest, []
        existing = set(os.listdir(folder))
        for precision in _precisions(request, task, spec, self.device):
            how = ", block by block" if spec.block_by_block else ""
            self._progress(f"Computing the step in {precision.name}{how}")
            release_model(inputs)
            manifest = copy.deepcopy(inputs)
            task.reader = Reader(folder, manifest)
            try:
                kernel = self._write_results(precision, Writer(folder, manifest))
                break
            except (RuntimeError, NotImplementedError, NotFinite) as error:
                # fp64's mask value is infinite in a model's fp32 parts.
                if precision is not FP64 or spec.nproc > 1:
                    raise
                warnings.append(
                    f"Recorded in fp32, since fp64 failed: {str(error).splitlines()[0].split('. Check')[0]}"
                )
            for name in set(os.listdir(folder)) - existing:
                (folder / name).unlink()
        manifest.warnings += warnings
        manifest.environment = describe_environment(self.device.type)
        manifest.reference = {
            "backend": spec.backend
            if spec.backend in BACKEND_NAMES
            else "custom",  # a golden never names code
            "kernel": kernel,
            "dtype": precision.name,
            "device": self.device.type,
            "strategy": spec.strategy,
            "nproc": spec.nproc,
            **({"block_by_block": True} if spec.block_by_block else {}),
            "seed": request.seed,
            "overrides": request.overrides,
            "data": request.data and Path(request.data).name,
            "date": time.strftime("%Y-%m-%d", time.gmtime()),
        } | provenance(request)
        task.reader = Reader(folder, collective.on_first(lambda: manifest))
        return task.reader

    def _write_results(self, precision: Precision, writer: Writer) -> str | None:
        with self.replay(
            Plan(self.plan.steps), dataclasses.replace(self.spec, dtype=precision.name)
        ) as replay:
            return write_results(replay, writer)

    def expect(self, plans: list[Plan]) -> None:
        """The ranks are warm already."""

    def next_feed(self, plan: Plan) -> None:
        """Our own step always has the golden's samples."""

    def noises(self) -> set[str]:
        dtypes = [
            *split_list("dtype", self._request.calibrate or CHOICES["dtype"]),
            self._request.dtype or "fp32",
        ]
        return {PRECISIONS[name].noise for name in dtypes}

    def floors(self, name: str, noise: Noise, table: NoiseTable) -> Noise:
        # fp32's amplified probes show this by themselves.
        return noise if name == "fp32" else with_small_updates(noise, table, self.task.reader)

    def sums_over_tokens(self, parameter: str) -> bool:
        return self.task.sums_over_rows(parameter)

    def examine(self, reader: Reader, calibration: Calibration) -> None:
        self.task.reader, manifest = reader, reader.manifest
        self._progress("Trying another split of the rows")
        find_dependence(self, self.plan)
        release_model(manifest)
        manifest.warnings += zero_gradient_warnings(manifest)
        if self._request.link_weights:
            collective.on_first(lambda: _unlink_weights(reader))


def record_into(request: Request, folder: Path, device_type: str, progress: Callable[[str], None]) -> None:
    record(RecordedStep(request, folder, device_type, progress), progress)


def _precisions(request: Request, task: Task, run: RunSpec, device: torch.device) -> list[Precision]:
    if request.dtype:
        return [PRECISIONS[request.dtype]]
    has_fp64 = "fp64" in backend_named(run.backend).supports and run.backend.partition(":")[2] not in _NO_FP64
    if has_fp64 and _fits_in_fp64(task, run, device):
        return [FP64, PRECISIONS["fp32"]]
    return [PRECISIONS["fp32"]]


def _fits_in_fp64(task: Task, run: RunSpec, device: torch.device) -> bool:
    manifest = task.reader.manifest
    elements = manifest.parameter_count() * (5 if manifest.optimizer else 2) + task.activation_elements()
    if run.block_by_block and (manifest.sketched or 8 * elements < total_memory(torch.device("cpu"))):
        elements = elements_block_by_block(task)
    cards = min(run.nproc, torch.cuda.device_count()) if device.type == "cuda" else 1
    return 8 * elements < 0.6 * total_memory(device) * cards


def _unlink_weights(reader: Reader) -> None:
    for name, entry in reader.manifest.files.items():
        if name.startswith("weights-"):
            entry.linked = True
            (reader.folder / name).unlink()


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
