"""A user's own loop as a source: `Golden.check` and `check_update` call the monitor on what they are handed."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.environment import describe_environment
from gradsnap.errors import InputError
from gradsnap.frameworks.dtensor import reduced, to_local
from gradsnap.golden.keys import BACKWARD_KINDS, OPTIMIZER_KINDS, key_of
from gradsnap.judge.judge import judge
from gradsnap.judge.rules import Rule
from gradsnap.launch import collective
from gradsnap.observe.instruments.buffers import Buffers
from gradsnap.observe.instruments.precision import (
    PrecisionAndKernels,
    attention_kernel,
    observe_precision,
    optimizers_of,
)
from gradsnap.observe.instruments.routing import RoutingReplay
from gradsnap.observe.measure.ranks import Measurement
from gradsnap.observe.measure.sketched import measure_against
from gradsnap.observe.monitor import Monitor
from gradsnap.observe.records import MicroBatch, Observed, StepRecord
from gradsnap.observe.run import Run, RunFacts, measured
from gradsnap.observe.snapshot.layout import Positions
from gradsnap.observe.snapshot.mapping import Mapping
from gradsnap.observe.snapshot.outputs import Outputs
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.observe.snapshot.pieces import Problem, Snapshot
from gradsnap.precision import PRECISIONS, precision_named
from gradsnap.reports.building import build_report
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.optimizer import RateWatch
from gradsnap.sources.builtin.tasks.splitting import FILLER, rows_of_rank
from gradsnap.sources.builtin.tasks.task import Task
from gradsnap.sources.loop_samples import LoopSamples

_SAMPLED_ELEMENTS = 16
Scalar = Tensor | float | None


def summed(value: Any) -> Any:
    """Carry out a DTensor's pending sum. Collective, so it precedes any work that may fail on one rank."""
    return reduced(value) if isinstance(value, Tensor) else value


def number(name: str, value: Scalar) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(to_local(value))
    if isinstance(value, Tensor) or not isinstance(value, Real | None):
        raise InputError(f"{name} must be one number. Reduce it first.")
    return None if value is None else float(value)


def add_scalar(snapshot: Snapshot, key: str, value: float | None) -> None:
    if value is None:
        snapshot.not_given.add(key)
    else:
        snapshot.add_scalar(key, value)


def _by_fineness(parameters: Parameters, unrounded: bool) -> set[str]:
    """The fp32 weights whose first values here are too fine for 16 bits, or those whose first values are not."""
    found = set()
    for bound in parameters.bound:
        values = bound.storage.weight().values.reshape(-1)[:_SAMPLED_ELEMENTS]
        if values.dtype == torch.float32 and len(values) == _SAMPLED_ELEMENTS and values.all():
            fits = any(torch.equal(values.to(low).float(), values) for low in (torch.bfloat16, torch.float16))
            if fits != unrounded:
                found.add(bound.golden_names[0])
    return found


class LoopStep:
    """One step of the user's loop, from `check` to `check_update`. It keeps no hold on the model."""

    def __init__(
        self, source: str, task: Task, step: int, dtype: str, rule: Rule, mapping: Mapping | None,
        share: tuple[int, int] | None,
    ) -> None:  # fmt: skip
        """`share` is the dp_rank and dp_size that this rank took its rows with. Not collective."""
        if not isinstance(dtype, str):
            raise InputError(
                f"dtype is {dtype!r}, and must be a name, which also says whether there are master weights. "
                f"Choose from: {', '.join(PRECISIONS)}."
            )
        self._source, self._task, self.step, self._share = source, task, step, share
        self._precision, self._rule, self._mapping = precision_named(dtype), rule, mapping or Mapping()
        self._own_rows = rows_of_rank(task.row_count(step), *(share or (0, 1)))
        self._loss: float | None = None
        self._loss_sum: float | None = None
        self._tokens: int | None = None
        self.unrounded: set[str] = set()  # the weights that were too fine for 16 bits, after the update
        self._outputs: list[Any] = []  # whose graphs show the precision and the kernel

    def given(
        self,
        loss: Scalar,
        loss_sum: Scalar,
        logits: Tensor | None,
        positions: Positions,
        input_grads: dict[str, Tensor] | None,
        loss_scale: float,
    ) -> Snapshot:
        """Check and place the arguments. Not collective."""
        if loss is not None and loss_sum is not None:
            raise InputError("Give loss= (the global mean) or loss_sum= (this rank's sum), not both.")
        self._loss, self._loss_sum = number("loss", loss), number("loss_sum", loss_sum)
        reader, snapshot, layout = self._task.reader, Snapshot(), self._task.layout(self.step)
        outputs = Outputs(reader.manifest, layout, snapshot, self.step, self._mapping)
        own_rows = self._own_rows
        if loss_sum is not None and own_rows == [FILLER] and not self._task.has_labels:
            self._loss_sum = 0.0
        key = key_of("logits", step=self.step)
        if logits is None:
            snapshot.not_given.add(key)
        elif key not in reader.manifest.tensors:
            raise InputError("This golden has no logits: its case returned only a loss. Drop logits=.")
        elif not isinstance(logits, Tensor):
            raise InputError(f"logits is a {type(logits).__name__}. Give the tensor, as in output.logits.")
        else:
            places = layout.place(logits, positions, own_rows)
            outputs.add("logits", "", logits, places)
            self._tokens = hash(tuple(layout.stored_rows(places).tolist()))
        if input_grads is None:
            snapshot.not_given |= {
                key_of("input_grad", n, self.step) for n in reader.manifest.task.input_gradients
            }
        for name, gradient in (input_grads or {}).items():
            if name not in reader.manifest.task.input_gradients:
                raise InputError(
                    f"The golden has no gradient for the input '{name}'. Drop it from input_grads."
                )
            if gradient is not None:
                places = layout.place(gradient, positions, own_rows)
                outputs.add("input_grad", name, gradient, places, loss_scale)
        self._outputs = [loss, loss_sum, logits]
        return snapshot

    def parameters(self, model: nn.Module) -> Parameters:
        if not isinstance(model, nn.Module):
            raise InputError(f"check takes the model, an nn.Module, and was given a {type(model).__name__}.")
        return Parameters(model, self._task.reader.manifest, self._mapping)

    def _optimizers(self, model: nn.Module) -> list[Any]:
        """Looked for only where the dtype claims master weights."""
        return optimizers_of(model) if self._precision.has_master_weights else []

    def check(
        self,
        model: nn.Module,
        snapshot: Snapshot,
        loss_scale: float,
        samples: LoopSamples,
        accumulates: bool,
        loaded_buffers: dict[str, Tensor],
        unrounded: set[str],
    ) -> Report:
        """`snapshot` is from `given`, and `unrounded` from the step before. Collective."""
        reader, step, weights = self._task.reader, self.step, None
        if len(set(collective.gather((step, self._precision, self._rule)))) > 1:
            raise InputError(
                "The ranks called check with different steps, dtypes or rules. Give all the same."
            )
        parameters = collective.fail_together(lambda: self.parameters(model))
        (buffers := Buffers(model, reader, self._mapping)).adopt_start(loaded_buffers)
        precision = PrecisionAndKernels(model, attention_kernel, self._optimizers(model))
        routing = RoutingReplay.of(model) if reader.manifest.keys("routing") else None
        monitor = Monitor(filter(None, [precision, buffers, samples, routing]), step)
        precision.outputs, self._outputs = self._outputs, []

        def observe() -> None:
            for output in precision.outputs:
                monitor.backward(output)
            monitor.gradients(parameters, snapshot, loss_scale)
            monitor.findings(snapshot)
            # A low precision's forward pass is the same either way.
            for name in unrounded & _by_fineness(parameters, unrounded=False):
                snapshot.problems[key_of("weight", name, step)] = Problem(
                    "rounded", "to 16 bits, since its update"
                )

        collective.fail_together(observe)
        record, taken = monitor.record, tuple(max(0, row) for row in self._own_rows)
        record.micro_batches = record.micro_batches or [MicroBatch(len(taken), taken)]
        record.backwards, record.loss_scale = 2 if accumulates else 1, loss_scale  # two or more
        self._ranks = collective.gather(record)
        add_scalar(snapshot, key_of("loss", step=step), self._global_loss())
        if step == 1:
            weights = measure_against(collective.fail_together(lambda: monitor.weights(parameters)), reader)
        report = self._report(model, snapshot, BACKWARD_KINDS, weights)
        if reader.manifest.optimizer is not None:
            self._before, self._rates = (
                collective.fail_together(lambda: monitor.before_update(parameters)),
                RateWatch(),
            )
        return report

    def _global_loss(self) -> float | None:
        own = None if self._loss_sum is None else (self._share, self._tokens, self._loss_sum)
        # Tensor-parallel ranks hold the same tokens and report the same sum, which counts once.
        sums = [entry[2] for entry in dict.fromkeys(collective.gather(own)) if entry is not None]
        return sum(sums) / self._task.reader.manifest.task.num_targets[self.step - 1] if sums else self._loss

    def check_update(self, model: nn.Module, grad_norm: Scalar) -> Report:
        """Collective."""

        def observe() -> Snapshot:
            parameters = self.parameters(model)
            snapshot = Monitor([], self.step).update(parameters, self._before)
            self.unrounded = _by_fineness(parameters, unrounded=True)
            add_scalar(snapshot, key_of("grad_norm", step=self.step), number("grad_norm", grad_norm))
            return snapshot

        snapshot, backward = collective.fail_together(observe), self._ranks[collective.rank()]
        seen = observe_precision(model, optimizers=self._optimizers(model))
        record = StepRecord(Observed(seen.weights), micro_batches=backward.micro_batches)
        # Which routers were followed still sets the tolerances. What they replayed has been counted.
        record.replayed, record.replayed_in = {key: set() for key in backward.replayed}, backward.replayed_in
        record.learning_rates = self._rates.seen
        self._ranks = collective.gather(record)
        return self._report(model, snapshot, OPTIMIZER_KINDS)

    def _report(
        self, model: nn.Module, snapshot: Snapshot, kinds: tuple[str, ...], weights: Measurement | None = None
    ) -> Report:
        reader, size, dp_size = (
            self._task.reader,
            collective.world_size(),
            self._share[1] if self._share else 1,
        )
        device = next((parameter.device.type for parameter in model.parameters()), "cpu")
        numbers: dict[str, float] = {"the data-parallel size": dp_size}
        if size != dp_size:
            numbers["the world size"] = size
            numbers["the model-parallel size"] = size / dp_size if dp_size > 1 else 1
        phases = [measured(snapshot, reader, self.step, kinds, self._ranks, self._rule.elementwise)]
        run = Run(self._source, phases, device, self._precision.name, weights=weights)
        run.facts = RunFacts(numbers, own_loop=True)
        name = f"{self._source} check nproc={size} {self._precision.name} {device}"
        if reader.manifest.steps > 1:
            name += f" step={self.step}"
        fields: dict[str, Any] = {"id": name, "nproc": size, "environment": describe_environment(device)}
        return build_report(judge(reader, [run], self._rule), self._task.layout, **fields)
