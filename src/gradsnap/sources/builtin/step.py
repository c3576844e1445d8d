"""One rank's training steps, under the monitor. The recorder, its probes and the verifier all run this."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import named_modules
from gradsnap.golden.keys import BACKWARD_KINDS, OPTIMIZER_KINDS, key_of, parse_key
from gradsnap.golden.manifest import OptimizerSettings
from gradsnap.golden.optimizers import CUSTOM, has_schedule, is_elementwise
from gradsnap.launch import collective
from gradsnap.observe.instruments.activations import Activations
from gradsnap.observe.instruments.buffers import Buffers
from gradsnap.observe.instruments.fp8_scales import Fp8Scales
from gradsnap.observe.instruments.instrument import Instrument, with_hooks
from gradsnap.observe.instruments.micro_batches import Samples
from gradsnap.observe.instruments.module_sums import (
    ModuleSketches,
    add_module_sums,
    held_boundaries,
    inner_modules,
)
from gradsnap.observe.instruments.precision import (
    PrecisionAndKernels,
    attention_kernel,
)
from gradsnap.observe.instruments.routing import RoutingRecorder, RoutingReplay
from gradsnap.observe.measure.sketched import measure_against
from gradsnap.observe.monitor import Monitor
from gradsnap.observe.plan import Plan
from gradsnap.observe.records import StepRecord
from gradsnap.observe.run import Run, measured
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.buffers import SavedBuffers
from gradsnap.observe.snapshot.mapping import Mapping
from gradsnap.observe.snapshot.outputs import Outputs
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.sources.builtin.assembly import build_model
from gradsnap.sources.builtin.blockwise import BlockByBlock
from gradsnap.sources.builtin.checkpoints import Checkpointer
from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.indexing import index_of
from gradsnap.sources.builtin.numerics import make_attention_repeatable
from gradsnap.sources.builtin.optimizer import clip_factor, gradient_norm, make_optimizer, make_schedule
from gradsnap.sources.builtin.own_optimizer import build_own, case_optimizer, cut_matrix, refuse_muon
from gradsnap.sources.builtin.tasks.language_model import TokenLoss
from gradsnap.sources.builtin.tasks.task import Task

INITIAL_LOSS_SCALE = 2.0**16


@dataclass
class Loop:
    """How a strategy or backend changes the loop itself."""

    # Entered around each micro-batch's forward and backward; told whether it is the last.
    around_microbatch: Callable[[bool], AbstractContextManager[Any]] | None = None
    # Replaces the loop over micro-batches. It is given them, and a function from one's logits to its loss.
    schedule: Callable[[list[Batch], Callable[[Tensor, Batch], Tensor]], None] | None = None
    # Replaces a scaled loss's own backward pass. It is also told the scale.
    backward: Callable[[Tensor, float], None] = lambda loss, loss_scale: loss.backward()
    optimizer: torch.optim.Optimizer | None = None  # if it cannot be built from the wrapped model
    update: Callable[[], None] | None = None  # replaces unscaling, clipping and the optimizer's step
    before_training: list[Callable[[], None]] = field(default_factory=list)
    warm_up_passes: int = 0
    kernel: Callable[[Tensor], str | None] = attention_kernel  # the attention kernel that ran
    # Builds the run's optimizer, for a strategy that needs it before it wraps the model. The replay sets it.
    build_optimizer: Callable[[nn.Module], torch.optim.Optimizer] = field(init=False)
    builds_muon: bool = False  # whether that is torch's Muon
    around_update: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    checkpointer: Checkpointer = field(default_factory=Checkpointer)
    after_loading: list[Callable[["Replay"], None]] = field(default_factory=list)  # a checkpoint


class Replay:
    """Every method is collective."""

    def __init__(self, task: Task, context: Context, plan: Plan) -> None:
        self._plan = plan
        self.task, self.context, self.manifest = task, context, context.reader.manifest
        task.require_run(context)
        self._loop = context.shared(Loop)
        self._loop.build_optimizer = self._build_optimizer
        name = self.manifest.optimizer and self.manifest.optimizer.name
        self._has_own_optimizer = bool(
            name and (name == CUSTOM or context.run.optimizer or case_optimizer(task))
        )
        self._loop.builds_muon = name == "muon" and not self._has_own_optimizer
        with self.phase("build"):
            self.model = build_model(task, context)
        self.blocks = context.shared(BlockByBlock)
        loop = self._loop
        self.blocks.require_plain_step(
            bool(loop.before_training or loop.around_microbatch or loop.schedule)
            or loop.backward is not Loop.backward
        )
        self.loss_scale = INITIAL_LOSS_SCALE if context.compute_dtype == torch.float16 else 1.0
        self.seconds = 0.0
        self.padded_tokens = 0
        self.optimizer: torch.optim.Optimizer | None = None
        self.schedule: LRScheduler | None = None
        self.next_batch = 1
        self._started = False
        self._layout = task.layout(1)  # of the step that is running
        self._indexes: dict[int, tuple[Batch, SampleIndex]] = {}  # by the id of each micro-batch
        self._buffers = Buffers(self.model, context.reader, context.mapping)
        self.monitor = Monitor(self._instruments())
        context.hooks.around_forward.append(self._watched_forward)

    def _instruments(self) -> Iterator[Instrument]:
        context, model, plan = self.context, self.model, self._plan
        yield Samples()
        yield Fp8Scales(model)
        yield (precision := PrecisionAndKernels(model, lambda loss: self._loop.kernel(loss)))
        # Transformer Engine's modules say for themselves, and are spared the watch's cost.
        if context.precision.name == "fp8" and not any("fp8" in vars(m) for m in model.modules()):
            context.hooks.around_forward.append(lambda: precision.fp8)
        outermost = dict(reversed(list(named_modules(model))))
        yield Activations(outermost, held_boundaries(self.manifest, outermost))
        # Under a mapping, a module of the same name may lay its features out in another way.
        if not context.run.compile and context.mapping == Mapping():
            yield ModuleSketches(outermost, inner_modules(self.manifest, outermost))
        if plan.golden is None:
            yield RoutingRecorder(model, with_hooks)
        else:
            yield RoutingReplay(model, context.reader, with_hooks, context.precision.noise, plan.probe)
            yield self._buffers

    def _watched_forward(self) -> AbstractContextManager[Any]:
        batch = self.context.batch
        if batch is None or self.blocks.recomputing:
            return contextlib.nullcontext()
        if id(batch) not in self._indexes:
            self._indexes[id(batch)] = batch, index_of(batch, self._layout, self.context)
        return self.monitor.forward(self._indexes[id(batch)][1])

    def run(self, steps: range) -> Run:
        """Its phases are made as they are taken."""
        context, reader = self.context, self.context.reader
        phases = (
            measured(snapshot, reader, step, kinds, ranks, self._plan.elementwise)
            for step, kinds, snapshot, ranks in self.phases(steps)
        )
        run = Run(context.run.golden, phases, context.run.device, context.precision.name)
        run.notes, run.failure_notes = context.notes, context.failure_notes
        if steps.start == 1 and self._plan.probe is None:
            weights = self.monitor.weights(self.parameters())
            self.blocks.leave_out_weights(weights)
            run.weights = measure_against(weights, reader)
        return run

    def start(self) -> None:
        """All that precedes the first step, or the loading of a checkpoint."""
        self._started = True
        _call(self._loop.before_training)
        if settings := self.manifest.optimizer:
            if not is_elementwise(settings):
                self._check_matrices()
            self.optimizer = self._loop.optimizer or self._build_optimizer(self.model)
            if has_schedule(settings):
                self.schedule = make_schedule(self.optimizer, settings, self.manifest.steps)
        # What these passes find is in a checkpoint, and must come from there.
        for _ in range(0 if self.context.resumes else self._loop.warm_up_passes):
            buffers = SavedBuffers(self.model)
            self._backward(1)
            buffers.restore()

    def _build_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        settings = self.manifest.optimizer or OptimizerSettings()
        if self._has_own_optimizer:
            return build_own(model, self.context.run.optimizer, self.task)
        return make_optimizer(model.parameters(), settings)

    def _check_matrices(self) -> None:
        if not (name := next(filter(None, collective.gather(cut_matrix(self.parameters()))), None)):
            return
        what = f"this layout flattens, fuses or cuts '{name}'"
        if self._loop.builds_muon and self._loop.optimizer is None:
            raise refuse_muon(what)
        self.context.failure_notes.append(f"The optimizer may need whole matrices, and {what}.")

    def phases(self, steps: range) -> Iterator[tuple[int, tuple[str, ...], Snapshot, list[StepRecord]]]:
        """Each one's step and kinds of result, a snapshot that is good until the next, and the ranks' records."""
        if not self._started:
            self.start()
        self._buffers.note_start()
        for step in steps:
            # A pass that is thrown away must not count in a running mean.
            before = SavedBuffers(self.model) if self.loss_scale > 1 else None
            snapshot, ranks = self._backward(step)
            # As a gradient scaler does, only without skipping the step.
            while before and self.loss_scale > 1 and _overflowed(snapshot, bool(self.blocks.placeholders)):
                before.restore()
                self.loss_scale /= 4
                snapshot, ranks = self._backward(step)
            self.next_batch += 1
            yield step, BACKWARD_KINDS, snapshot, ranks
            if self.optimizer is not None:
                update = self._update(step, self.optimizer, snapshot)
                ranks[collective.rank()] = self.monitor.record  # which now has its learning rates
                yield step, OPTIMIZER_KINDS, update, ranks

    def parameters(self) -> Parameters:
        return Parameters(self.model, self.manifest, self.context.mapping)

    def _backward(self, step: int) -> tuple[Snapshot, list[StepRecord]]:
        context, hooks, monitor = self.context, self.context.hooks, self.monitor
        monitor.begin_step(step)
        self._layout, self._indexes = self.task.layout(step), {}
        batches = self.task.microbatches(self.next_batch, context)
        # The strategy averages over these ranks, and the loss wants their sum.
        output_divisor = self.loss_scale * context.dp_size * context.sizes["cp"]
        factor = output_divisor / self.manifest.task.num_targets[step - 1]
        results: dict[int, tuple[Batch, Tensor, Tensor | None]] = {}

        def finish(batch: Batch, loss: Tensor, logits: Tensor | None) -> Tensor:
            results[id(batch)] = (batch, loss.detach(), None if logits is None else logits.detach())
            monitor.backward(loss)
            make_attention_repeatable(loss)
            self.blocks.require_fetched(loss)
            return loss * factor

        self.model.zero_grad()
        _call(hooks.before_step)
        started = self._now()
        if schedule := self._loop.schedule:
            total = context.shared(TokenLoss).total
            with self.phase("schedule"):
                schedule(
                    batches, lambda logits, batch: finish(batch, total(logits, batch["targets"]), logits)
                )
        else:
            for number, batch in enumerate(batches, 1):
                with self._around_microbatch(number == len(batches)):
                    with self.phase("forward"), context.forward_pass(batch):
                        loss, logits = self.task.forward(self.model, batch, context)
                    with self.phase("backward"):
                        self._loop.backward(finish(batch, loss, logits), self.loss_scale)
        _call(hooks.after_backward)
        self.seconds = self._now() - started
        self.padded_tokens = sum(batch["positions"][..., 0].numel() for batch in batches)

        snapshot = Snapshot()
        outputs = Outputs(self.manifest, self.task.layout(step), snapshot, step, context.mapping)
        for batch, _, logits in results.values():
            if logits is not None:
                outputs.add("logits", "", logits, batch["positions"])
            for name in self.manifest.task.input_gradients:
                if (gradient := batch["inputs"][name].grad) is not None:
                    outputs.add("input_grad", name, gradient, batch["positions"], output_divisor)
        if context.shared(TokenLoss).fused:
            snapshot.not_given.add(key_of("logits", step=step))
        parameters = self.parameters()
        collective.fail_together(lambda: monitor.gradients(parameters, snapshot, self.loss_scale))
        self.blocks.add_gradients(snapshot, self.loss_scale)
        monitor.findings(snapshot, output_divisor)
        monitor.record.loss = sum(float(loss) for _, loss, _ in results.values())
        monitor.record.backwards, monitor.record.loss_scale = len(batches), self.loss_scale
        return snapshot, self._join_ranks(snapshot, step)

    def _join_ranks(self, snapshot: Snapshot, step: int) -> list[StepRecord]:
        """Add the results that no one rank holds. Returns every rank's record."""
        replica, layout = self.context.coordinate("tp"), self._layout
        everyone = collective.gather((replica, self.monitor.record))
        # Each tensor-parallel rank gives its own total, so that they are all checked.
        total = sum(record.loss or 0.0 for other, record in everyone if other == replica)
        snapshot.add_scalar(key_of("loss", step=step), total / self.manifest.task.num_targets[step - 1])
        ranks = [record for _, record in everyone]
        if any(rank.module_sums for rank in ranks):
            count = int((layout.stored_rows(layout.positions([*range(layout.rows)])) >= 0).sum())
            add_module_sums(snapshot, ranks, step, count, self._plan.golden is None)
        for rank in (*ranks, self.monitor.record):
            rank.module_sums = []
        return ranks

    def _update(self, step: int, optimizer: torch.optim.Optimizer, gradients: Snapshot) -> Snapshot:
        assert self.manifest.optimizer is not None
        hooks, parameters = self.context.hooks, self.parameters()
        with self.phase("optimizer"):
            norm = gradient_norm(gradients)
            factor = clip_factor(norm, self.manifest.optimizer) / self.loss_scale
            if self._loop.update is None:
                for bound in parameters.bound:
                    if (gradient := bound.storage.gradient_tensor()) is not None:
                        to_local(gradient).mul_(factor)
            before = self.monitor.before_update(parameters, optimizer.param_groups)
            with self._loop.around_update():
                (self._loop.update or optimizer.step)()
            if self.schedule:
                self.schedule.step()
            _call(hooks.after_optimizer)
        snapshot = self.monitor.update(parameters, before)
        snapshot.add_scalar(key_of("grad_norm", step=step), norm)
        return snapshot

    def _around_microbatch(self, last: bool) -> AbstractContextManager[Any]:
        if self._loop.around_microbatch:
            return self._loop.around_microbatch(last)
        no_sync = None if last else getattr(self.model, "no_sync", None)
        return no_sync() if no_sync else contextlib.nullcontext()

    def phase(self, name: str) -> AbstractContextManager[Any]:
        on_cuda = self.context.device.type == "cuda"
        return torch.cuda.nvtx.range(f"gradsnap.{name}") if on_cuda else contextlib.nullcontext()

    def _now(self) -> float:
        if self.context.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def _overflowed(snapshot: Snapshot, block_by_block: bool) -> bool:
    if not block_by_block:
        return not math.isfinite(gradient_norm(snapshot))
    # On one rank, and some are on the host.
    whole = (p.values for key, held in snapshot.pieces.items() if parse_key(key).kind == "grad" for p in held)
    return not all(values.isfinite().all() for values in (*whole, *snapshot.sketches.values()))


def _call(hooks: list[Any]) -> None:
    for hook in hooks:
        hook()
