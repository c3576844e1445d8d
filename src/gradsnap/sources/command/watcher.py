"""One rank's first steps, as snapshots.

Once a step's gradients have been measured, the golden's take their place. So clipping and the optimizer are
judged on equal input, and each step starts from the golden's state. Otherwise Adam would turn the rounding
of near-zero gradients into updates of either sign, and every later step would be blunt.
"""

import atexit
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from gradsnap.diagnosis.resuming import State
from gradsnap.environment import describe_environment
from gradsnap.frameworks.adapter import Held
from gradsnap.frameworks.dtensor import reduced, to_local
from gradsnap.golden.keys import key_of
from gradsnap.observe.instruments.autograd_graph import graph_nodes
from gradsnap.observe.instruments.dropout import generator_states
from gradsnap.observe.instruments.state import summarize
from gradsnap.observe.measure.ranks import RankSums
from gradsnap.observe.perturb.probes import Probe
from gradsnap.observe.snapshot.buffers import add_buffers, named_buffers
from gradsnap.observe.snapshot.parameters import Bound, Parameters
from gradsnap.observe.snapshot.pieces import Piece, Snapshot
from gradsnap.observe.structure import disable_dropout
from gradsnap.sources.command.binding import Binding
from gradsnap.sources.command.channel import (
    FIRST_STEP,
    Plan,
    loss_scale_file,
    send,
    wait_for,
    wait_to_be_stopped,
)
from gradsnap.sources.command.conditions import Conditions, skipped_step
from gradsnap.sources.command.discovery import Trained, find_trained
from gradsnap.sources.command.engines.engine import Update
from gradsnap.sources.command.precision import precision_of_step
from gradsnap.sources.command.records import Passes, Start, Step
from gradsnap.sources.command.samples import Feeder, call_of, fingerprints, map_tensors, stored_calls
from gradsnap.sources.command.sandbox.inside import mark_run_changed
from gradsnap.sources.command.sinks import DropoutSink, MeasuringSink, TruthSink, open_sink


class Watcher:
    """Made at the first forward pass of training. No method is collective, except to finish a DTensor's sum."""

    def __init__(
        self,
        plan: Plan,
        folder: Path,
        conditions: Conditions,
        optimized: list[Tensor],
        optimizers: Callable[[], Iterable[torch.optim.Optimizer]],
        called: nn.Module,
        place: tuple[int, int],
    ) -> None:
        self._plan, self._folder, self._conditions, self._place = plan, folder, conditions, place
        self._device, self._optimizers, self._probe = optimized[0].device, optimizers, Probe(plan)
        self._entry: nn.Module | None = None  # the module that is given the rows
        self.step, self.optimizer_steps, self.record, self._passes = 1, 0, Step(), Passes()
        self._read: set[int] = set()  # parameters, by number, whose gradients this step has taken
        self._stepped: set[int] = set()
        self._norms: list[float] = []
        self._before: tuple[Parameters, list[Held], Update] | None = None
        self._generators: list[Tensor] = []  # as the truth's forward pass found them
        self._undo: list[Callable[[], object]] = []
        self._start(find_trained(optimized, called))
        atexit.register(lambda: self._end_step(stop=False) if self._stepped else None)

    def _start(self, trained: Trained) -> None:
        mark_run_changed()
        plan, model = self._plan, trained.model
        settings = _dropout_settings(model)
        if not plan.dropout:
            disable_dropout(model)
        self._conditions.had_dropout |= _dropout_settings(model) != settings
        self._sink = open_sink(plan, self._folder, model, trained.optimized)
        self._binding = Binding(trained, self._sink.manifest, plan)
        weights = self._binding.weights()
        if isinstance(self._sink, TruthSink):
            add_buffers(weights, named_buffers(model, persistent_only=True), "buffer", 1)
        sums, device = self._sink.take(weights), self._device.type
        if isinstance(self._sink, MeasuringSink):
            if not plan.resumes:
                self._binding.load(self._sink.reader, weights)
                self._probe.disturb_weights(_all_pieces(weights))
            self._binding.note_steady_buffers()
        described = self._sink.manifest if isinstance(self._sink, TruthSink) else None
        environment = describe_environment(device)
        if plan.full_precision:
            environment.pop("NVIDIA_TF32_OVERRIDE", None)  # which is then ours, and no change of the user's
        send(
            self._folder,
            0,
            *self._place,
            Start(sums, device, environment, described, self._state() if plan.resumes else None),
        )
        if plan.resumes:
            self.step = int(wait_for(self._folder, FIRST_STEP).read_text())
        self._feeder = self._new_feeder()

    def _state(self) -> State:
        """Less the optimizer's settings: a script may set those at any time between two steps."""
        state = summarize(self._binding.model, self._binding.parameters, self._optimizers())
        return dataclasses.replace(state, learning_rates=set(), settings={})

    def note_loss_scale(self, scale: float) -> None:
        if self._plan.saves and self._place[0] == 0:
            (self._folder / loss_scale_file(self.step - 1)).write_text(str(scale))

    def _new_feeder(self) -> Feeder | None:
        if not self._plan.feed or not isinstance(self._sink, MeasuringSink):
            return None
        # The reference's own feeding goes backwards, so that labels left outside the model do not fit by luck.
        return Feeder(
            stored_calls(self._sink.reader, self.step), *self._place, backwards=bool(self._plan.probe)
        )

    def arithmetic(self) -> AbstractContextManager[Any]:
        return self._probe.arithmetic()

    def before_forward(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        if self._entry is None and any(parameter.requires_grad for parameter in module.parameters()):
            self._entry = module
        if isinstance(self._sink, TruthSink):
            self._generators = generator_states()
        arguments = dict(enumerate(args)) | kwargs
        if module is not self._entry or not (call := call_of(arguments)):
            return args, kwargs
        if self._feeder is not None:
            arguments = self._feeder.feed(arguments, call)
            args, kwargs = (
                tuple(arguments[at] for at in range(len(args))),
                {name: arguments[name] for name in kwargs},
            )
            call = call_of(arguments)
        self._passes.rows += fingerprints(call)
        self._passes.forwards += 1
        self._passes.argument = next(iter(call))
        if isinstance(self._sink, TruthSink):
            self._passes.calls.append(
                {path: values.detach().to("cpu", copy=True) for path, values in call.items()}
            )
        return args, kwargs

    def after_forward(self, output: Any) -> None:
        found: dict[str, Tensor] = {}
        map_tensors(output, found.setdefault)
        self._passes.model_gave_loss |= any(
            not values.ndim and values.requires_grad for values in found.values()
        )
        if before := self._generators:
            self._generators = []
            self._passes.model_drew |= not all(map(torch.equal, before, generator_states()))

    def before_backward(self, loss: Tensor | None) -> None:
        """A script that clips between micro-batches gets its own gradients back, clipped as it had them."""
        for undo in self._undo:
            undo()
        if self._read - self._stepped:
            self._read, self._norms = set(self._stepped), []
        self._undo, passes = [], self._passes
        passes.backwards += 1
        if (
            not self._conditions.loss_is_known
            or type(loss) is not Tensor
            or loss.numel() != 1
            or passes.loss is None
        ):
            passes.loss = None
            return
        passes.loss += float(loss) / self._conditions.loss_scale
        entropies = [node for node in graph_nodes(loss) if node.name().startswith("NllLoss")]
        if len(entropies) == 1:  # its gradient at a target is that target's weight
            entropies[0].register_hook(
                lambda inputs, _: passes.token_weights.append(_token_weight(inputs[0]))
            )

    def on_zero_grad(self) -> None:
        self._undo = []
        if self._passes.backwards:  # their losses may have left no gradient
            self._passes.loss = None

    def read_gradients(
        self, tensors: Iterable[Tensor], divisor: float = 1.0, clip: Callable[[], object] | None = None
    ) -> bool:
        """Take those that this step has not, and put the golden's in. Returns whether there were any."""
        found = self._binding.of(tensors)
        if found.keys() & self._stepped and (clip is None or self._passes.backwards):
            self._end_step()  # some optimizer steps less often than the others
        found = self._binding.training(found)
        fresh = self._binding.some([bound for number, bound in found.items() if number not in self._read])
        self._read |= found.keys()
        snapshot = Snapshot()
        fresh.add(snapshot, "grad", self.step, map(_settled_gradient, fresh.bound), divisor)
        if divisor != 1 and not all(piece.values.isfinite().all() for piece in _all_pieces(snapshot)):
            raise skipped_step(self.step)
        _merge(self.record.backward, self._sink.take(snapshot))
        known = self._sink.replaceable(snapshot)
        pieces = [piece for held in known.values() for piece in held]
        if clip is not None and pieces:
            self._undo += [functools.partial(p.values.copy_, p.values.clone()) for p in pieces] + [clip]
        self._sink.replace(known)
        self._probe.disturb_gradients(pieces)
        return bool(fresh.bound)

    def after_clipping(self, norm: Tensor | float | None, most: float | None) -> None:
        if norm is not None and most is not None:
            self._norms.append(float(to_local(reduced(norm)) if isinstance(norm, Tensor) else norm))
            self.record.clipping_acted = bool(self.record.clipping_acted or self._norms[-1] > most)

    def before_step(self, update: Update) -> None:
        self._binding.require_known(update.tensors)
        self.read_gradients(update.tensors, update.loss_scale)
        found = self._binding.of(update.tensors)
        self._stepped |= found.keys()
        self.record.loss_scale = max(update.loss_scale, self._conditions.loss_scale)
        self._undo, stepping = [], self._binding.some(list(self._binding.training(found).values()))
        self._before = stepping, stepping.copy_weights(), update
        self.record.learning_rates |= {float(g["lr"]) for g in update.groups if g.get("lr") is not None}

    def after_step(self) -> None:
        if self._before is None:
            return
        (stepping, before, update), self._before, snapshot = self._before, None, Snapshot()
        self._probe.disturb_updates(stepping, before, update.groups)
        stepping.add_updates(snapshot, self.step, before)
        _merge(self.record.update, self._sink.take(snapshot))
        _merge(self.record.backward, self._sink.take(self._binding.new_buffers(self.step)))
        self.record.passes.extend(self._passes)
        self._passes = Passes()
        self.optimizer_steps += 1
        if self._stepped >= self._binding.numbers:
            self._end_step()

    def _end_step(self, stop: bool = True) -> None:
        record, snapshot = self.record, Snapshot()
        if self._feeder is not None:
            self._feeder.finish()
        if self._norms:
            snapshot.add_scalar(key_of("grad_norm", step=self.step), math.hypot(*self._norms))
        else:
            snapshot.not_given.add(key_of("grad_norm", step=self.step))
        _merge(record.update, self._sink.take(snapshot))
        record.dtype, record.asked_for = precision_of_step(
            self._binding.model, self._device, self._binding.updated_dtypes(), self._conditions
        )
        record.had_dropout, record.has_kinks = self._conditions.had_dropout, self._probe.kinks.met_one
        self._sink.finish()
        record.state = self._state() if self._plan.saves else None
        record.dropout = self._sink.record if isinstance(self._sink, DropoutSink) else None
        send(self._folder, self.step, *self._place, record)
        if self.step == self._plan.steps and stop:
            wait_to_be_stopped(self._folder)
        self.step, self.record, self._read, self._stepped, self._norms = (
            self.step + 1,
            Step(),
            set(),
            set(),
            [],
        )
        self._feeder = self._new_feeder()


def _token_weight(gradient: Tensor) -> float:
    with _disable_current_modes():  # or a probe would take this minimum for a kink of the model's
        return -float(to_local(gradient).min())


def _dropout_settings(model: nn.Module) -> list[float]:
    return [value for module in model.modules() for value in vars(module).values() if type(value) is float]


def _all_pieces(snapshot: Snapshot) -> list[Piece]:
    return [piece for pieces in snapshot.pieces.values() for piece in pieces]


def _settled_gradient(bound: Bound) -> Held | None:
    storage = bound.storage
    if (gradient := storage.gradient_tensor()) is None:
        return None
    settled = storage.settle(gradient)
    if settled is not gradient and storage.parameter.grad is gradient:
        storage.parameter.grad = settled  # so that writing to it reaches the optimizer
    return storage.locate(settled)


def _merge(sums: RankSums, later: RankSums) -> None:
    for key in later.parts:
        sums.problems.pop(key, None)
    sums.parts.update(later.parts)
    sums.problems.update(later.problems)
    sums.not_given.update(later.not_given)
