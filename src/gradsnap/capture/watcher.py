"""One rank's first steps, as snapshots.

Once a step's gradients have been measured, the golden's take their place. So clipping and the optimizer are
judged on equal input, and each step starts from the golden's state. Otherwise Adam would turn the rounding
of near-zero gradients into updates of either sign, and every later step would be blunt.
"""

import atexit
import contextlib
import copy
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

from gradsnap.capture.conditions import Conditions, skipped_step
from gradsnap.capture.discovery import find_trained
from gradsnap.capture.engines.engine import Update
from gradsnap.capture.engines.megatron_layout import mapping_to_one_rank, split_config
from gradsnap.capture.overlay import TRAINING_MARK
from gradsnap.capture.plan import FIRST_STEP, Plan, loss_scale_file, send, wait_for, wait_to_be_stopped
from gradsnap.capture.precision import precision_of_step
from gradsnap.capture.probes import Probe
from gradsnap.capture.records import Passes, Start, Step
from gradsnap.capture.rows import Feeder, call_of, fingerprints, map_tensors, stored_calls
from gradsnap.capture.sinks import DropoutSink, MeasuringSink, TruthSink, open_sink
from gradsnap.compare.measure import RankSums
from gradsnap.diagnosis.resuming import State
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.frameworks.adapter import Held
from gradsnap.frameworks.dtensor import reduced, to_local
from gradsnap.frameworks.walking import named_storages, storage_of
from gradsnap.golden.keys import key_of
from gradsnap.replay.autograd_graph import graph_nodes
from gradsnap.replay.state import summarize
from gradsnap.run.environment import describe_environment
from gradsnap.run.plugins import load_plugin
from gradsnap.snapshot import mapping
from gradsnap.snapshot.buffers import add_buffers, named_buffers
from gradsnap.snapshot.loading import load_buffers, load_weights, overwrite
from gradsnap.snapshot.parameters import Bound, Parameters
from gradsnap.snapshot.pieces import Piece, Problem, Snapshot
from gradsnap.tasks.structure import disable_dropout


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
        self._optimized, self._optimizers = optimized, optimizers
        self._trained, self._probe = find_trained(self._optimized, called), Probe(plan)
        self._entry: nn.Module | None = None  # the module that is given the rows
        self.step, self.optimizer_steps, self.record, self._passes = 1, 0, Step(), Passes()
        self._read: set[int] = set()  # parameters, by number, whose gradients this step has taken
        self._stepped: set[int] = set()
        self._norms: list[float] = []
        self._before: tuple[Parameters, list[Held]] | None = None
        self._undo: list[Callable[[], object]] = []
        self._start()
        atexit.register(lambda: self._end_step(stop=False) if self._stepped else None)

    def _start(self) -> None:
        plan, model, masters = self._plan, self._trained.model, self._trained.masters
        settings = _dropout_settings(model)
        if not plan.dropout:
            disable_dropout(model)
        self._conditions.had_dropout |= _dropout_settings(model) != settings
        optimized, own_parameters = (
            set(map(id, self._optimized)),
            (s.parameter for _, s in named_storages(model)),
        )
        ids = {id(p) for p in own_parameters if p.requires_grad and id(masters.get(id(p), p)) in optimized}
        if not plan.golden and split_config(model):
            raise CouldNotRun(
                "Record a Megatron script without tensor, pipeline or expert parallelism, and verify it with them."
            )
        self._sink = open_sink(plan, self._folder, model, ids)
        rules = _load_mapping(plan) if plan.mapping else mapping_to_one_rank(model, self._sink.manifest)
        self._parameters = Parameters(model, self._sink.manifest, rules)
        # Each tensor that the script may clip or step, with its parameters by number. A flat one has several.
        self._bound: dict[int, dict[int, Bound]] = {}
        for number, shown in enumerate(self._parameters.bound):
            master = masters.get(id(shown.storage.parameter))
            own = (
                shown
                if master is None
                else dataclasses.replace(shown, storage=storage_of(shown.names[0], master))
            )
            self._parameters.bound[number] = own
            for bound in (shown, own) if id(shown.storage.parameter) in ids else ():
                self._bound.setdefault(id(bound.storage.parameter), {})[number] = bound
        self._numbers = {number for held in self._bound.values() for number in held}
        weights = Snapshot()
        self._parameters.add_weights(weights)
        if isinstance(self._sink, TruthSink):
            add_buffers(weights, named_buffers(model, persistent_only=True), "buffer", 1)
        sums, device = self._sink.take(weights), self._optimized[0].device.type
        if isinstance(self._sink, MeasuringSink) and not plan.resumes:
            if self._sink.manifest.sketched:  # it has no weights to give
                load_buffers(model, self._sink.reader)
            else:
                load_weights(model, self._sink.reader, rules)
                overwrite(weights.pieces if masters else {}, self._sink.reader)
            self._probe.disturb_weights(_all_pieces(weights))
        self._buffers = {name: to_local(values).clone() for name, values in self._steady_buffers().items()}
        (self._folder / TRAINING_MARK).touch()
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
        state = summarize(self._trained.model, self._parameters, self._optimizers())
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
        found = self._bound_to(tensors)
        if found.keys() & self._stepped and (clip is None or self._passes.backwards):
            self._end_step()  # some optimizer steps less often than the others
        fresh = self._some([bound for number, bound in found.items() if number not in self._read])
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
        self.read_gradients(update.tensors, update.loss_scale)
        found = self._bound_to(update.tensors)
        self._stepped |= found.keys()
        self.record.loss_scale = max(update.loss_scale, self._conditions.loss_scale)
        self._undo, stepping = [], self._some(list(found.values()))
        self._before = stepping, stepping.copy_weights()
        self.record.learning_rates |= {float(g["lr"]) for g in update.groups if g.get("lr") is not None}

    def after_step(self) -> None:
        if self._before is None:
            return
        (stepping, before), self._before, snapshot = self._before, None, Snapshot()
        stepping.add_updates(snapshot, self.step, before)
        _merge(self.record.update, self._sink.take(snapshot))
        _merge(self.record.backward, self._sink.take(self._new_buffers()))
        self.record.passes.extend(self._passes)
        self._passes = Passes()
        self.optimizer_steps += 1
        if self._stepped >= self._numbers:
            self._end_step()

    def _steady_buffers(self) -> dict[str, Tensor]:
        """Those that the reference's steps leave alone."""
        manifest, own = self._sink.manifest, named_buffers(self._trained.model)
        known = (name for name in manifest.buffers if name in own and self._plan.golden)
        return {name: own[name] for name in known if key_of("new_buffer", name) not in manifest.tensors}

    def _new_buffers(self) -> Snapshot:
        snapshot, own, manifest = Snapshot(), named_buffers(self._trained.model), self._sink.manifest
        for name in manifest.buffers:
            key = key_of("new_buffer", name, self.step)
            if name not in own or list(own[name].shape) != getattr(
                manifest.tensors.get(key), "shape", [*own[name].shape]
            ):
                snapshot.not_given.add(key)
            elif name not in self._buffers:
                add_buffers(snapshot, {name: own[name]}, "new_buffer", self.step)
            elif not torch.equal(to_local(own[name]), self._buffers[name]):
                snapshot.problems[key] = Problem(
                    "extra", "it changed, though the reference's steps leave it alone"
                )
        return snapshot

    def _end_step(self, stop: bool = True) -> None:
        record, snapshot = self.record, Snapshot()
        if self._feeder is not None:
            self._feeder.finish()
        if self._norms:
            snapshot.add_scalar(key_of("grad_norm", step=self.step), math.hypot(*self._norms))
        else:
            snapshot.not_given.add(key_of("grad_norm", step=self.step))
        _merge(record.update, self._sink.take(snapshot))
        held = (self._parameters.bound[number].storage.weight().values for number in self._numbers)
        updated = {values.dtype for values in held if values.numel()}
        record.dtype, record.asked_for = precision_of_step(
            self._trained.model, self._optimized[0].device, updated, self._conditions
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

    def _bound_to(self, tensors: Iterable[Tensor]) -> dict[int, Bound]:
        return {number: bound for t in tensors for number, bound in self._bound.get(id(t), {}).items()}

    def _some(self, bound: list[Bound]) -> Parameters:
        some = copy.copy(self._parameters)
        some.bound = bound
        return some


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


def _load_mapping(plan: Plan) -> mapping.Mapping:
    assert plan.mapping is not None
    with contextlib.chdir(plan.working_folder):
        found = load_plugin("mappings", plan.mapping)
    found = found() if callable(found) else found
    if not isinstance(found, mapping.Mapping):
        raise InputError(
            f"{plan.mapping} gave a {type(found).__name__}. Make it a gradsnap.Mapping, or a function that returns one."
        )
    return found
