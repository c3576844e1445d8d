"""Our own step as a source of runs, on the ranks of this process group. All of it is collective."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from gradsnap.observe.plan import Plan
from gradsnap.observe.run import Run
from gradsnap.precision import FP64, precision_named
from gradsnap.sources.builtin.blockwise import BlockByBlock
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.matrix import RunSpec, second_half
from gradsnap.sources.builtin.memory import release_model
from gradsnap.sources.builtin.numerics import numerics
from gradsnap.sources.builtin.probing import Emulation
from gradsnap.sources.builtin.recording.sketches import stacked_sketches
from gradsnap.sources.builtin.registry import backend_named
from gradsnap.sources.builtin.step import Replay
from gradsnap.sources.builtin.tasks.task import Task

# Lower than a gradient scaler's usual range, so that the tolerances cover a cautious user's underflow.
_PROBE_LOSS_SCALE = 1024.0


def current_device(device_type: str) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if device_type == "cuda" else torch.device("cpu")


class OwnStep:
    def __init__(self, task: Task, spec: RunSpec) -> None:
        self.task, self.spec, self.device = task, spec, current_device(spec.device)

    @contextlib.contextmanager
    def replay(self, plan: Plan, spec: RunSpec, deterministic: bool = True) -> Iterator[Replay]:
        """`spec` is the run's whole layout. One that resumes has its second half's built."""
        precision = FP64 if spec.dtype == FP64.name else precision_named(spec.dtype)
        context = Context(
            second_half(spec) if plan.resumes else spec, precision, self.task.reader, self.device
        )
        context.resumes = spec if plan.resumes else None
        if plan.golden is None and self.task.reader.manifest.sketched:
            context.shared(BlockByBlock).sketch = stacked_sketches
        # Under a probe, randomness that is left in the model then shows.
        torch.manual_seed(plan.probe.seed + 1 if plan.probe else 0)
        with numerics(precision, self.device, deterministic), context.cleanup:
            yield Replay(self.task, context, plan)

    @contextlib.contextmanager
    def run(self, plan: Plan) -> Iterator[Run]:
        """A probe of the reference."""
        assert plan.probe is not None
        manifest, spec = self.task.reader.manifest, dataclasses.replace(self.spec, dtype=plan.probe.dtype)
        if backend_named(spec.backend).attention:
            backend = manifest.task.default_backend if plan.probe.fused_attention else "eager"
            spec = dataclasses.replace(spec, backend=backend)
        release_model(manifest)
        with self.replay(plan, spec) as replay:
            replay.loss_scale = min(replay.loss_scale, _PROBE_LOSS_SCALE)
            Emulation(plan.probe, replay)
            yield replay.run(range(1, plan.steps + 1))
