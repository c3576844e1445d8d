"""A golden in the user's own training loop."""

import math
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from gradsnap.errors import InputError
from gradsnap.golden.manifest import OptimizerSettings
from gradsnap.golden.optimizers import CUSTOM
from gradsnap.hub.locate import locate
from gradsnap.judge.rules import Rule
from gradsnap.launch import collective
from gradsnap.launch.copies import require_same_golden
from gradsnap.launch.meeting import meet_in
from gradsnap.observe.instruments.buffers import Buffers
from gradsnap.observe.instruments.dropout import DropoutWatch
from gradsnap.observe.instruments.instrument import with_hooks
from gradsnap.observe.instruments.routing import RoutingReplay
from gradsnap.observe.monitor import Monitor
from gradsnap.observe.snapshot.inferring import infer
from gradsnap.observe.snapshot.loading import allocate, load_weights
from gradsnap.observe.snapshot.mapping import Mapping
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.observe.structure import disable_dropout, dropout_in_model
from gradsnap.reports.dropout_report import dropout_report
from gradsnap.reports.report import Report
from gradsnap.sources import loop
from gradsnap.sources.builtin.dropout_settings import (
    Setting,
    find_settings,
    not_turned_on,
    recorded_dropout,
    turned_on,
)
from gradsnap.sources.builtin.optimizer import make_optimizer, make_schedule
from gradsnap.sources.builtin.tasks.case import CaseSource
from gradsnap.sources.builtin.tasks.opening import open_reader
from gradsnap.sources.builtin.tasks.splitting import FILLER, rows_of_rank
from gradsnap.sources.builtin.tasks.task import open_task
from gradsnap.sources.loop_samples import LoopSamples


def load(
    source: str | os.PathLike[str], *, case: CaseSource | None = None, trust_remote_code: bool = False
) -> "Golden":
    """Open a golden from a folder or an `hf://` URI. This runs no code that the golden names or holds.

    `case` lets `build_model` and `rescale_loss` work for a golden that was recorded from one.
    """
    return Golden(os.fspath(source), case, trust_remote_code)


class Golden:
    """A recorded step. Get one from `gradsnap.load`. Steps count from 1."""

    def __init__(self, source: str, case: CaseSource | None, trust_remote_code: bool) -> None:
        self._source = source
        self._reader = open_reader(*locate(source), trust_remote_code)
        self._manifest = self._reader.manifest
        self._task = open_task(self._reader, case, trust_remote_code)
        self._shares: dict[int, tuple[int, int]] = {}  # for each step, the dp_rank and dp_size last asked for
        self._step = 1
        self._routing: weakref.WeakSet[RoutingReplay] = weakref.WeakSet()
        self._accumulates = False  # whether a part of this rank's rows has been taken as a micro-batch
        self._fed = LoopSamples(self._task)
        self._checked: loop.LoopStep | None = None  # whose update comes next
        self._own_dropout = weakref.WeakKeyDictionary[nn.Module, dict[str, float]]()  # that was turned off
        self._unrounded: dict[int, set[str]] = {}  # by the step of the last update
        self._loaded_buffers = weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]]()

    def __fspath__(self) -> str:
        return self._source

    def __repr__(self) -> str:
        return f"<Golden {self._source}>"

    @property
    def steps(self) -> int:
        """How many batches the golden holds."""
        return self._manifest.steps

    @property
    def num_targets(self) -> float:
        """The count that the loss is a mean over, on all ranks together, for the batch last asked for."""
        return self._manifest.task.num_targets[self._step - 1]

    @property
    def optimizer_settings(self) -> OptimizerSettings | None:
        """`name`, `lr`, `weight_decay`, `clip`, `beta1`, `beta2`, `eps`, `schedule` and `warmup`, or None."""
        return self._manifest.optimizer

    def build_model(
        self,
        *,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
        attention: str | None = None,
    ) -> nn.Module:
        """The reference model with the golden's weights, in train mode and without dropout.

        `attention` is transformers' `attn_implementation`.
        """
        with torch.random.fork_rng(devices=[]):
            model = self._task.build(dtype, attention or self._manifest.task.default_backend)
        allocate(model, torch.device(device))
        self.load_weights(model)
        return model

    def load_weights(self, model: nn.Module, *, mapping: Mapping | None = None) -> None:
        """Load the weights into a plain, wrapped or sharded model, and turn its dropout off.

        In a mixture of experts, routing near-ties follow the golden from then on.
        """
        load_weights(model, self._reader, mapping)
        for path, value in dropout_in_model(model).items():
            owner, _, attribute = path.rpartition(".")
            self._own_dropout.setdefault(model.get_submodule(owner), {})[attribute] = value
        disable_dropout(model)
        routing = RoutingReplay.of(model) or RoutingReplay(model, self._reader, with_hooks)
        routing.follow(self._reader)
        routing.begin_step(self._step)
        self._routing.add(routing)
        self._fed.watch(model)
        self._loaded_buffers[model] = Buffers(model, self._reader, mapping or Mapping()).note_start()
        self._accumulates = False

    def build_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        """The recorded optimizer. Clipping, to `optimizer_settings.clip`, is left to you."""
        if self._settings().name == CUSTOM:
            raise InputError(f"{self._source} was recorded with your own optimizer. Build that yourself.")
        return make_optimizer(parameters, self._settings())

    def build_schedule(self, optimizer: torch.optim.Optimizer) -> LRScheduler:
        """The recorded schedule, to step once after each of the optimizer's steps."""
        return make_schedule(optimizer, self._settings(), self.steps)

    def _settings(self) -> OptimizerSettings:
        if self._manifest.optimizer is None:
            raise InputError(f"{self._source} has no optimizer steps. Record it with --steps.")
        return self._manifest.optimizer

    def batch(self, dp_rank: int = 0, dp_size: int = 1, *, step: int = 1) -> dict[str, Tensor]:
        """This rank's rows, on the CPU. Labels are unshifted, with -100 for none.

        A golden recorded with a position offset adds `position_ids`.

        A rank beyond the last row gets a copy of row 0, so that it can still step. For a language
        model the copy has no targets; for a case, `rescale_loss` gives it no weight.
        """
        return self._task.arguments(self._rows(dp_rank, dp_size, step))

    def _rows(self, dp_rank: int, dp_size: int, step: int) -> dict[str, Tensor]:
        batch = self._task.select(step, self._take_rows(dp_rank, dp_size, step))
        for name in self._manifest.task.input_gradients:
            batch[name].requires_grad_()
        return batch

    def samples(self, dp_rank: int = 0, dp_size: int = 1, *, step: int = 1) -> list[dict[str, Any]]:
        """The same rows one by one, for your own collator: unpadded `input_ids` and `labels`, and `row`.

        `row` is the number to give in `positions`; it is -1 for the copy that an idle rank gets.
        """
        samples = self._task.unpadded(self._rows(dp_rank, dp_size, step))
        rows = self._take_rows(dp_rank, dp_size, step)
        return [{**sample, "row": row} for sample, row in zip(samples, rows, strict=True)]

    def rescale_loss(self, mean_loss: Tensor, batch: dict[str, Tensor] | None = None) -> Tensor:
        """Turn this rank's mean loss into the one to back-propagate when gradients are averaged over ranks.

        A mean of means is wrong when ranks hold different numbers of targets. The result's mean
        over the data-parallel ranks is the global loss. For a micro-batch, pass it as `batch`.
        """
        dp_rank, dp_size = self._shares.get(self._step, (0, 1))
        rows = rows_of_rank(self._task.row_count(self._step), dp_rank, dp_size)
        self._fed.see((batch or {}).values())
        batch = self._task.select(self._step, rows) if batch is None else batch
        count = self._task.count(batch, self._step)
        self._accumulates |= any(isinstance(v, Tensor) and v.shape[:1] < (len(rows),) for v in batch.values())
        if not count or rows == [FILLER]:
            return mean_loss.nan_to_num() * 0  # a mean over no targets is NaN
        return mean_loss * (count * dp_size / self.num_targets)

    def check(
        self,
        model: nn.Module,
        *,
        loss: Tensor | float | None = None,
        loss_sum: Tensor | float | None = None,
        logits: Tensor | None = None,
        positions: Tensor | tuple[Tensor, Tensor] | None = None,
        input_grads: dict[str, Tensor] | None = None,
        dtype: str = "fp32",
        mapping: Mapping | None = None,
        loss_scale: float = 1.0,
        step: int | None = None,
        strict: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        exact: bool = False,
    ) -> Report:
        """Compare the model's gradients with the golden's. Call it on every rank, before clipping.

        Every rank gets the same report, or the same exception. The model is not changed.

        Args:
            loss: The mean over all ranks' targets, unscaled.
            loss_sum: In its place, the sum over this rank's targets.
            logits: This rank's, laid out like `batch()` unless `positions` is given.
            positions: Each token's row and position in the golden's batch, as one tensor
                `[..., 2]` or as two. A negative row marks padding.
            input_grads: For a case, the global loss's gradient for this rank's rows of each input.
            dtype: The lowest precision that the step used, which picks the tolerances.
            loss_scale: What the gradients are still multiplied by.
            step: By default, that of the batch last asked for.
        """
        step = self._step if step is None else step
        self._checked = None
        meet_in("check")
        require_same_golden(self._source, self._manifest.digest, self._manifest.reference.get("date"))
        loss, loss_sum, logits = map(loop.summed, (loss, loss_sum, logits))

        def prepare() -> tuple[loop.LoopStep, Snapshot]:
            self._require_step(step)
            if not (math.isfinite(loss_scale) and loss_scale > 0):
                raise InputError(
                    f"loss_scale is {loss_scale}. Give the positive number that the loss was multiplied by."
                )
            rule, share = Rule(rtol, atol, exact, strict), self._shares.get(step)
            checked = loop.LoopStep(self._source, self._task, step, dtype, rule, mapping, share)
            return checked, checked.given(loss, loss_sum, logits, positions, input_grads, loss_scale)

        checked, snapshot = collective.fail_together(prepare)
        modules = model.modules() if isinstance(model, nn.Module) else []
        buffers = next((self._loaded_buffers[m] for m in modules if m in self._loaded_buffers), {})
        report = checked.check(
            model,
            snapshot,
            loss_scale,
            self._fed,
            self._accumulates,
            buffers,
            self._unrounded.get(step - 1, set()),
        )
        self._go_to(self._step)
        if self._manifest.optimizer is not None:
            self._checked = checked
        return report

    def check_update(self, model: nn.Module, *, grad_norm: Tensor | float | None = None) -> Report:
        """Compare how the weights moved since `check`. Call it on every rank, after the optimizer's step.

        `grad_norm` is the global norm before clipping, as `clip_grad_norm_` returns it.
        """
        checked, self._checked = self._checked, None
        meet_in("check_update")
        grad_norm = loop.summed(grad_norm)
        if any(collective.gather(checked is None)) or checked is None:
            raise InputError(
                "check_update needs a golden recorded with --steps, and a call of check before the step."
            )
        report = checked.check_update(model, grad_norm)
        self._unrounded = {checked.step: checked.unrounded}
        return report

    def check_dropout(
        self, model: nn.Module, step: Callable[[], object], *, mapping: Mapping | None = None
    ) -> Report:
        """Call `step` with dropout on, and check that recomputation repeats it and that replicas agree.

        `step` runs your forward and backward passes, up to the reduced gradients, which it leaves in the model.
        The dropout is what `load_weights` turned off, or else the golden's. Call it on every rank.
        """
        meet_in("check_dropout")

        def prepare() -> tuple[dict[str, float], dict[str, Setting], list[Setting]]:
            if not isinstance(model, nn.Module) or not callable(step):
                raise InputError("check_dropout takes the model, and a function that runs your step.")
            own = [
                Setting(m, *item) for m in model.modules() for item in self._own_dropout.get(m, {}).items()
            ]
            paths = {} if own else recorded_dropout(self._task)
            return paths, find_settings(model, paths), own

        paths, found, own = collective.fail_together(prepare)
        with turned_on([*own, *found.values()]), DropoutWatch(model) as watch:
            step()
        monitor, gradients = Monitor([watch]), Snapshot()
        parameters = collective.fail_together(lambda: Parameters(model, self._manifest, mapping))
        collective.fail_together(lambda: monitor.gradients(parameters, gradients))
        monitor.findings(gradients)
        ranks, found_by_rank = zip(*collective.gather((monitor.record, list(found))), strict=True)
        fields = {"golden": self._source, "nproc": len(ranks), "options": {"dropout": True}}
        name = f"{self._source} check nproc={len(ranks)} dropout"
        return dropout_report(ranks, not_turned_on(paths, found_by_rank), id=name, **fields)

    def _infer_mapping(self, model: nn.Module) -> Mapping:
        return infer(model, self._reader)

    def _require_step(self, step: int) -> None:
        if not 1 <= step <= self.steps:
            raise InputError(
                f"There is no step {step}: {self._source} has steps 1 to {self.steps}. Count from 1."
            )

    def _take_rows(self, dp_rank: int, dp_size: int, step: int) -> list[int]:
        self._require_step(step)
        rows = rows_of_rank(self._task.row_count(step), dp_rank, dp_size)
        self._shares[step] = dp_rank, dp_size
        self._go_to(step)
        return rows

    def _go_to(self, step: int) -> None:
        self._step = step
        for instrument in (self._fed, *self._routing):
            instrument.begin_step(step)
