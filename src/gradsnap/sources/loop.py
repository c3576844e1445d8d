"""The work behind `Golden.check`: turn what the user hands in into a snapshot, and judge it."""

import functools
from numbers import Real
from typing import Any

from torch import Tensor, nn

from gradsnap.diagnosis.evidence import RunFacts
from gradsnap.environment import describe_environment
from gradsnap.errors import InputError
from gradsnap.frameworks.dtensor import reduced, to_local
from gradsnap.golden.keys import key_of
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.replayed_ties import Routing, joined
from gradsnap.judge.rules import Rule
from gradsnap.launch import collective
from gradsnap.observe.instruments.precision import (
    Observed,
    attention_kernel,
    observe_precision,
    optimizers_of,
)
from gradsnap.observe.instruments.routing import RoutingReplay
from gradsnap.observe.snapshot.buffers import add_new_buffers
from gradsnap.observe.snapshot.layout import Positions
from gradsnap.observe.snapshot.mapping import Mapping
from gradsnap.observe.snapshot.outputs import Outputs
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.precision import PRECISIONS
from gradsnap.reports.building import build_report
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.tasks.splitting import FILLER, rows_of_rank
from gradsnap.sources.builtin.tasks.task import Task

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


class LoopCheck:
    def __init__(
        self,
        source: str,
        task: Task,
        model: nn.Module,
        dtype: str,
        rule: Rule,
        step: int,
        share: tuple[int, int] | None,
    ) -> None:
        """`share` is the dp_rank and dp_size that this rank took its rows with. Not collective."""
        if not isinstance(model, nn.Module):
            raise InputError(f"check takes the model, an nn.Module, and was given a {type(model).__name__}.")
        if not isinstance(dtype, str):
            raise InputError(
                f"dtype is {dtype!r}, and must be a name, which also says whether there are master weights. "
                f"Choose from: {', '.join(PRECISIONS)}."
            )
        self._model, self._observed = model, Observed()
        self._kernel: str | None = None
        self._routing: Routing | None = None
        self.rule, self.step, self._task, self._share = rule, step, task, share
        self._loss: float | None = None
        self._loss_sum: float | None = None
        self._tokens: int | None = None
        self._source, size = source, collective.world_size()
        device = next((parameter.device.type for parameter in model.parameters()), "cpu")
        dp_size = share[1] if share else 1
        numbers: dict[str, float] = {"the data-parallel size": dp_size}
        if size != dp_size:
            numbers["the world size"] = size
            numbers["the model-parallel size"] = size / dp_size if dp_size > 1 else 1
        self.facts = RunFacts(numbers, own_loop=True)
        self._comparison = Comparison(task.reader, rule, dtype, device)

    def given(
        self,
        loss: Scalar,
        loss_sum: Scalar,
        logits: Tensor | None,
        positions: Positions,
        input_grads: dict[str, Tensor] | None,
        mapping: Mapping | None,
        loss_scale: float,
    ) -> Snapshot:
        """Check and place the arguments. Not collective."""
        if loss is not None and loss_sum is not None:
            raise InputError("Give loss= (the global mean) or loss_sum= (this rank's sum), not both.")
        self._loss, self._loss_sum = number("loss", loss), number("loss_sum", loss_sum)
        reader, snapshot, layout = self._task.reader, Snapshot(), self._task.layout(self.step)
        outputs = Outputs(reader.manifest, layout, snapshot, self.step, mapping or Mapping())
        own_rows = rows_of_rank(self._task.row_count(self.step), *(self._share or (0, 1)))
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
        for name in reader.manifest.task.input_gradients if input_grads is None else ():
            snapshot.not_given.add(key_of("input_grad", name, self.step))
        for name, gradient in (input_grads or {}).items():
            if name not in reader.manifest.task.input_gradients:
                raise InputError(
                    f"The golden has no gradient for the input '{name}'. Drop it from input_grads."
                )
            if gradient is not None:
                places = layout.place(gradient, positions, own_rows)
                outputs.add("input_grad", name, gradient, places, loss_scale)
        if loss_scale != 1:
            self.facts.numbers["the loss scale"] = loss_scale
        add_new_buffers(snapshot, self._model, reader, mapping or Mapping(), self.step)
        self._observe([loss, loss_sum, logits])
        return snapshot

    def _optimizers(self) -> list[Any]:
        """Looked for only where the dtype claims master weights."""
        return optimizers_of(self._model) if self._comparison.precision.has_master_weights else []

    def _observe(self, outputs: list[Any]) -> None:
        self._observed = observe_precision(self._model, outputs, self._optimizers())
        self._kernel = next(filter(None, map(attention_kernel, outputs)), None)
        if self._task.reader.manifest.keys("routing") and (replay := RoutingReplay.of(self._model)):
            self._routing = replay.tally(self.step, self._comparison.precision.noise)

    def _share_observations(self, accumulates: bool) -> None:
        own = (self._observed, self._kernel, self._routing, accumulates)
        observed, kernels, routings, accumulating = zip(*collective.gather(own), strict=True)
        self._observed = functools.reduce(Observed.__or__, observed)
        self._kernel = "+".join(sorted({k for found in kernels if found for k in found.split("+")})) or None
        self._comparison.refusal = self._observed.refusal(self._comparison.precision)
        self._comparison.splits_rows = any(accumulating) or collective.world_size() > 1
        self._comparison.add_routing(joined(routings), self.step)

    @property
    def routed_freely(self) -> bool:
        return self._comparison.routed_freely

    def backward(
        self, snapshot: Snapshot, parameters: Parameters, loss_scale: float, accumulates: bool = False
    ) -> Report:
        """Collective."""
        if len(set(collective.gather((self.step, self._comparison.precision, self.rule)))) > 1:
            raise InputError(
                "The ranks called check with different steps, dtypes or rules. Give all the same."
            )
        self._share_observations(accumulates)
        if self.step == 1:
            weights = Snapshot()
            collective.fail_together(lambda: parameters.add_weights(weights))
            self._comparison.add_weights(weights)
        add_scalar(snapshot, key_of("loss", step=self.step), self._global_loss())
        parameters.add_gradients(snapshot, self.step, loss_scale)
        self._comparison.add_backward(snapshot, self.step)
        claimed = self._comparison.precision
        return self._report(
            kernel=self._kernel,
            observed_dtype=self._observed.name(claimed),
            unexercised=self._observed.unexercised(claimed),
        )

    def _global_loss(self) -> float | None:
        own = None if self._loss_sum is None else (self._share, self._tokens, self._loss_sum)
        # Tensor-parallel ranks hold the same tokens and report the same sum, which counts once.
        sums = [entry[2] for entry in dict.fromkeys(collective.gather(own)) if entry is not None]
        return sum(sums) / self._task.reader.manifest.task.num_targets[self.step - 1] if sums else self._loss

    def update(self, snapshot: Snapshot, routed_freely: bool = False) -> Report:
        """Collective."""
        own = observe_precision(self._model, optimizers=self._optimizers())
        observed = functools.reduce(Observed.__or__, collective.gather(own))
        self._comparison.refusal = Observed(observed.weights).refusal(self._comparison.precision)
        if routed_freely:
            self._comparison.add_routing(None, self.step)
        self._comparison.add_update(snapshot, self.step)
        return self._report()

    def _report(self, **fields: Any) -> Report:
        comparison, size = self._comparison, collective.world_size()
        name = f"{self._source} check nproc={size} {comparison.precision.name} {comparison.device}"
        name += f" step={self.step}" * (comparison.reader.manifest.steps > 1)
        fields |= {"id": name, "golden": self._source, "nproc": size}
        environment = describe_environment(comparison.device or "cpu")
        return build_report(comparison, self.facts, self._task.layout, environment=environment, **fields)
