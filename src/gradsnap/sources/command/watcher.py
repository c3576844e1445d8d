"""Follow one rank of a script through its first steps.

Once a step's gradients have been measured, the golden's take their place. So clipping and the optimizer are
judged on equal input, and each step starts from the golden's state. Otherwise Adam would turn the rounding
of near-zero gradients into updates of either sign, and every later step would be loose.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.environment import describe_environment
from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.adapter import Held
from gradsnap.frameworks.dtensor import reduced, to_local
from gradsnap.frameworks.walking import named_modules
from gradsnap.golden.keys import DETAILED_STEPS, key_of, parse_key
from gradsnap.golden.reader import Reader
from gradsnap.observe.calls import call_of, detached, map_tensors, split_arguments, stored_calls
from gradsnap.observe.instruments.averages import Averages
from gradsnap.observe.instruments.branches import Branches
from gradsnap.observe.instruments.buffers import Buffers
from gradsnap.observe.instruments.dropout import DropoutWatch, generator_states
from gradsnap.observe.instruments.dropout_rates import DropoutRates
from gradsnap.observe.instruments.fp8_scales import Fp8Scales
from gradsnap.observe.instruments.instrument import CallTable, Instrument
from gradsnap.observe.instruments.losses import Losses
from gradsnap.observe.instruments.micro_batches import Samples
from gradsnap.observe.instruments.operators import Operators
from gradsnap.observe.instruments.precision import dtype_names
from gradsnap.observe.instruments.routing import RoutingRecorder, RoutingReplay
from gradsnap.observe.instruments.schedules import Schedules
from gradsnap.observe.instruments.setup import ModelSetup
from gradsnap.observe.instruments.start import describe_start
from gradsnap.observe.instruments.state import summarize
from gradsnap.observe.instruments.updates import WeightsInUse, note_settings
from gradsnap.observe.measure.ranks import RankSums
from gradsnap.observe.monitor import Monitor
from gradsnap.observe.perturb.scripts import ScriptProbe
from gradsnap.observe.plan import Plan
from gradsnap.observe.records import IN_THE_LOSS, State, StepRecord
from gradsnap.observe.samples import KnownSamples, SampleIndex
from gradsnap.observe.snapshot.buffers import add_buffers, named_buffers
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.observe.snapshot.pieces import Piece, Snapshot
from gradsnap.observe.structure import disable_dropout, find_boundaries
from gradsnap.sources.command.binding import Binding, load_mapping
from gradsnap.sources.command.channel import (
    FIRST_STEP,
    loss_scale_file,
    place,
    send,
    wait_for,
    wait_to_be_stopped,
)
from gradsnap.sources.command.conditions import Conditions, require_working_gpu, skipped_step
from gradsnap.sources.command.discovery import find_trained
from gradsnap.sources.command.engines.engine import Update
from gradsnap.sources.command.feeding.draws import Draws
from gradsnap.sources.command.feeding.intake import Intake
from gradsnap.sources.command.footprint import footprint_on
from gradsnap.sources.command.interaction import embeddings_in, interacting_module, mixes_samples
from gradsnap.sources.command.late_reduction import reduce_early, spread_over_ranks
from gradsnap.sources.command.messages import Start, Step
from gradsnap.sources.command.module_names import golden_modules
from gradsnap.sources.command.sandbox.inside import mark_run_changed
from gradsnap.sources.command.script_dtypes import precision_of_step, reduction_dtypes
from gradsnap.sources.command.seeds import python_generators, reseed_generators
from gradsnap.sources.command.sinks import MeasuringSink, ReferenceSink
from gradsnap.sources.command.sparse_gradients import fill_sparse_gradients


class Watcher:
    """Calls the monitor for a script, from the first forward pass of its training. Never collective."""

    def __init__(
        self,
        plan: Plan,
        folder: Path,
        conditions: Conditions,
        optimized: list[Tensor],
        optimizers: Callable[[], Iterable[torch.optim.Optimizer]],
        called: nn.Module,
        intake: Intake,
        draws: Draws | None,
    ) -> None:
        self._plan, self._folder, self._conditions, self._place = plan, folder, conditions, place()
        self._intake, self._draws = intake, draws
        self._device = min(optimized, key=lambda tensor: tensor.is_meta).device
        self._optimizers, self._probe = optimizers, ScriptProbe(plan)
        self._entry: nn.Module | None = None  # the module that is given the samples
        self._last_arguments: dict[Any, Any] = {}  # its last, where the plan tries them again
        self._calls, self._losses = CallTable(), Losses()
        self._samples = Samples(notes_contents=plan.golden is not None and plan.probe is None)
        self._in_training_pass, self._in_use, self._schedules = False, WeightsInUse(), Schedules()
        self._before: tuple[Parameters, list[Held], Update] | None = None
        self._operators: Operators | None = None
        self._read_for_clipping = True  # whether the last clipping was of gradients that were not yet taken
        self._undo: list[Callable[[], object]] = []
        self.optimizer_steps, self._had_dry_run = 0, False
        self._embeddings: list[Tensor] = []  # since the last backward pass, where the plan tries them
        self._begin_step(self._start(optimized, called))

    def at_exit(self) -> None:
        if self._stepped:
            self._end_step(stop=False)

    @property
    def step(self) -> int:
        return self._monitor.step

    @property
    def record(self) -> StepRecord:
        return self._monitor.record

    def _start(self, optimized: list[Tensor], called: nn.Module) -> int:
        """Returns the number of the first step."""
        mark_run_changed()
        plan, device, mapping = self._plan, self._device.type, load_mapping(self._plan)
        measuring = MeasuringSink(plan, self._folder) if plan.golden else None
        golden = measuring.manifest if measuring else None
        trained = find_trained(optimized, called, golden, mapping, plan.surveys)
        model = trained.model
        if self._draws is not None:
            self._draws.name_modules(model)
        if plan.redraws:
            reseed_generators()
        if device == "cpu":
            require_working_gpu()
        settings, self._rates = _dropout_settings(model), DropoutRates(model)
        if not plan.dropout:
            disable_dropout(model)
        self._conditions.had_dropout |= _dropout_settings(model) != settings
        self._sink = sink = measuring or ReferenceSink(plan, self._folder, model, trained.optimized)
        self._binding = Binding(trained, sink.manifest, plan)
        self._monitor = Monitor([self._losses, self._samples, self._rates])
        self._averages = Averages(self._binding.parameters)
        self._averages.follow(self._binding.find_copies())  # before the golden's weights are in memory too
        weights = self._monitor.weights(self._binding.parameters)
        buffers = named_buffers(model, persistent_only=True)
        if isinstance(sink, ReferenceSink):
            add_buffers(weights, buffers, "buffer", 1)
        described = describe_start(weights, buffers, measuring.reader if measuring else None)
        described.ran_early = self._conditions.ran_early
        start = Start(sink.take(weights), described, device, describe_environment(device), None)
        start.inventory = trained.inventory
        if isinstance(sink, ReferenceSink):
            start.model = sink.manifest
            if plan.seeded:
                sink.manifest.tensors |= plan.seeded
                self._binding.load(
                    Reader(self._folder, dataclasses.replace(sink.manifest, buffers={})), weights
                )
                self._averages.follow_weights()
        elif plan.resumes:
            start.state = self._state()
        else:
            self._binding.load(sink.reader, weights)
            self._averages.follow_weights()
            self._probe.disturb_weights(_all_pieces(weights))
        self._monitor.instruments += self._instruments(model)
        if plan.full_precision:
            start.environment.pop("NVIDIA_TF32_OVERRIDE", None)  # which is then ours, and not the user's
        send(self._folder, 0, *self._place, start)
        return int(wait_for(self._folder, FIRST_STEP).read_text()) if plan.resumes else 1

    def _instruments(self, model: nn.Module) -> Iterator[Instrument]:
        sink, mapping = self._sink, self._binding.parameters.mapping
        if self._plan.dropout:
            yield DropoutWatch(model).__enter__()  # until the process is stopped
            return
        modules = dict(reversed(list(named_modules(model))))
        if isinstance(sink, ReferenceSink):
            sink.manifest.boundaries = find_boundaries(modules)
            yield from (RoutingRecorder(model, self._calls), Branches())
        else:
            yield RoutingReplay(model, sink.reader, self._calls, probe=self._plan.probe)
            yield (buffers := Buffers(self._binding.model, sink.reader, mapping))
            buffers.note_start()
        names = golden_modules(model, self._binding.parameters)
        yield from (ModelSetup(dict(names)), Fp8Scales(model))
        if self._plan.traces:
            self._operators = Operators(names)
            yield self._operators

    def _state(self) -> State:
        """Less the optimizer's settings: a script may set those at any time between two steps."""
        state = summarize(self._binding.model, self._binding.parameters, self._optimizers())
        return dataclasses.replace(state, learning_rates=set(), settings={})

    def note_loss_scale(self, scale: float) -> None:
        if self._plan.saves and self._place[0] == 0:
            (self._folder / loss_scale_file(self.step - 1)).write_text(str(scale))

    def _begin_step(self, step: int) -> None:
        self._monitor.begin_step(step)
        self._message, self._norms = Step(self.record), list[float]()
        self._read: set[int] = set()  # parameters, by number, whose gradients this step has taken
        self._stepped: set[int] = set()
        calls = stored_calls(self._sink.reader, step) if isinstance(self._sink, MeasuringSink) else None
        self._known, self._awaits_backward = KnownSamples(calls), False

    def arithmetic(self, is_captured: bool = False) -> AbstractContextManager[Any]:
        """For a pass, which may be one that a CUDA graph captures."""
        if is_captured and self._operators is not None:
            self._operators.give_up()
        return self._probe.arithmetic(self._binding.weights_in_use(), is_captured)

    def note_evaluation(self, module: nn.Module) -> None:
        if any(parameter.requires_grad for parameter in module.parameters()):
            self.record.validated |= not module.training
            self.record.called_early |= not (self.record.backwards or self._awaits_backward)

    def take_arguments(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any, SampleIndex]:
        """Of an outermost call in training: those to call it with, and the samples that they hold."""
        if self._entry is None and any(parameter.requires_grad for parameter in module.parameters()):
            self._entry = module
        arguments = dict(enumerate(args)) | kwargs
        self._intake.note_training()
        if self.step == 2 and not (self.record.backwards or self._awaits_backward):
            # Composer makes its own after the first update.
            self._averages.follow(self._binding.find_copies())
        self._awaits_backward = True
        if module is not self._entry or not (call := call_of(arguments)):
            return args, kwargs, SampleIndex()
        arguments = self._intake.to_model(self.step, arguments, call)
        if self._plan.tries_interaction:
            self._last_arguments = detached(arguments)
        return *split_arguments(arguments), self._known.index(call_of(arguments))

    def forward(
        self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, samples: SampleIndex
    ) -> Any:
        """Make an outermost call in training."""
        generators = _generators() if isinstance(self._sink, ReferenceSink) else None
        if self._draws is not None:
            self._draws.after_call = True
        with self._monitor.forward(samples), self.training_pass():
            output = self.inner_call(call, module, args, kwargs)
        found: dict[str, Tensor] = {}
        map_tensors(output, found.setdefault)
        if not module.training:
            self._rates.await_backward(found.values())
        self.record.model_gave_loss |= any(not v.ndim and v.requires_grad for v in found.values())
        self.record.model_drew |= generators is not None and generators != _generators()
        return output

    def note_hidden_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """In place of `forward`, for a call whose inside cannot be read: in a CUDA graph, or under torch.func."""
        if self._plan.feed and self._plan.feed.at == "model":
            raise CouldNotRun(
                "The command has other samples than the golden, takes them from no loader that can be fed, and calls "
                "its model in a CUDA graph or under torch.func. Give both commands the same samples, or turn the "
                "graph off."
            )
        if self._operators is not None:
            self._operators.give_up()
        args, kwargs = map_tensors((args, kwargs), lambda path, values: torch.func.debug_unwrap(values))
        with self._monitor.forward(self.take_arguments(module, args, kwargs)[2]):
            pass

    @contextlib.contextmanager
    def training_pass(self) -> Iterator[None]:
        self._in_training_pass = True
        try:
            with self.arithmetic():
                yield
        finally:
            self._in_training_pass = False

    def inner_call(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._in_training_pass:
            return call(module, *args, **kwargs)
        output = self._calls.call(call, module, args, kwargs)
        if self._plan.tries_interaction and self.step == 1 and self._place[1] == 1 and self._awaits_backward:
            self._embeddings += embeddings_in(output)
        return output

    def before_backward(self, loss: Tensor | None) -> None:
        """A script that clips between micro-batches gets its own gradients back, clipped as it had them."""
        for undo in self._undo:
            undo()
        if self._read - self._stepped:
            self._read, self._norms = set(self._stepped), []
        self._undo, self._awaits_backward = [], False
        self.record.loop_drew |= self._intake.has_drawn_since_loading()
        if self._draws is not None:
            self._draws.after_call = False
        embeddings, self._embeddings = self._embeddings, []
        if loss is not None and mixes_samples(loss, embeddings):
            self.record.interacting_module = IN_THE_LOSS
        self._losses.scale = self._conditions.loss_scale if self._conditions.loss_is_known else None
        self._monitor.backward(loss)

    def after_zero_grad(self) -> None:
        """Passes whose gradients are zeroed before the first step were a dry run, unless that keeps happening."""
        self.record.zeroed_unused |= bool(self._plan.by_hand and self._read - self._stepped)
        self._undo = []
        was_dry = self._losses.has_pending and not (
            self.optimizer_steps or self._awaits_backward or self._had_dry_run
        )
        gradients = (bound.storage.gradient_tensor() for bound in self._binding.parameters.bound)
        if was_dry and not any(gradient is not None and to_local(gradient).any() for gradient in gradients):
            self._had_dry_run = True
            self._monitor.findings(Snapshot())
            self._intake.taken.called.clear()
            self._begin_step(self.step)
            self._begin_draws()
            self.record.followed_dry_run = True
        self._losses.forget()

    def _begin_draws(self) -> None:
        if self._draws is not None:
            self._draws.begin_step(self.step)

    def read_gradients(
        self, tensors: Iterable[Tensor], divisor: float = 1.0, clip: Callable[[], object] | None = None
    ) -> bool:
        """Take those that this step has not, and put the golden's in. Returns whether there were any."""
        found = self._binding.of(tensors)
        if found.keys() & self._stepped and (clip is None or self._losses.has_pending):
            self._end_step()  # some optimizer steps less often than the others
        found = self._binding.training(found)
        fresh = self._binding.some([bound for number, bound in found.items() if number not in self._read])
        self._read |= found.keys()
        if self._sink.fills_sparse:
            fill_sparse_gradients((bound.storage.parameter for bound in fresh.bound), self._optimizers())
        snapshot = Snapshot()
        self._monitor.gradients(fresh, snapshot, divisor, writable=True)
        if divisor != 1 and not all(piece.values.isfinite().all() for piece in _all_pieces(snapshot)):
            raise skipped_step(self.step)
        if self._plan.dropout:  # nothing is compared with the golden
            self._monitor.findings(snapshot)
            return bool(fresh.bound)
        unreduced = {
            k: held for k, held in snapshot.pieces.items() if parse_key(k).name in self._plan.unreduced
        }
        if unreduced:
            reduce_early(unreduced, self._sink.manifest)
        _merge(self._message.backward, self._sink.take(snapshot))
        known = self._sink.replaceable(snapshot)
        pieces = [piece for held in known.values() for piece in held]
        if clip is not None and pieces:
            self._undo += [functools.partial(p.values.copy_, p.values.clone()) for p in pieces] + [clip]
        self._sink.replace(known)
        self._probe.disturb_gradients(pieces)
        if unreduced:
            spread_over_ranks(unreduced)
        return bool(fresh.bound)

    def before_clipping(self, tensors: list[Tensor], clip: Callable[[], object]) -> None:
        self._read_for_clipping = self.read_gradients(tensors, clip=clip)

    def after_clipping(self, norm: Tensor | float | None, most: float | None) -> None:
        is_first, self._read_for_clipping = self._read_for_clipping, True
        if most is not None:
            self.record.clipping_limits.add(float(most))
        if is_first and norm is not None and most is not None:
            value = float(to_local(reduced(norm)) if isinstance(norm, Tensor) else norm)
            if value not in self._norms:  # groups may be clipped by one norm
                self._norms.append(value)
            self.record.clipping_acted = bool(self.record.clipping_acted or value > most)

    def before_step(self, update: Update) -> None:
        self._binding.require_known(update.tensors)
        self.read_gradients(update.tensors, update.loss_scale)
        found = self._binding.of(update.tensors)
        if not self._stepped:
            self._schedules.note_step(self._optimizers())
        self._stepped |= found.keys()
        self.record.loss_scale = max(update.loss_scale, self._conditions.loss_scale)
        self._undo, stepping = [], self._binding.some(list(self._binding.training(found).values()))
        self._before = stepping, self._monitor.before_update(stepping, update.groups), update
        _merge(self._message.backward, self._sink.take(self._averages.changes(self.step)))
        self.record.may_clip_unseen |= update.may_clip
        for group in (group for group in update.groups if group["params"]):
            held = self._binding.of(group["params"]).values()
            note_settings(self.record, group, {name for bound in held for name in bound.golden_names})
        copies = {bound.golden_names[0]: self._binding.copies_in_use(bound) for bound in stepping.bound}
        self._in_use.before_update(self.record, copies)
        self._probe.before_update(self._device)

    def after_step(self, reduced_elements: int = 0) -> None:
        """`reduced_elements` counts those that the optimizer itself reduced over ranks."""
        if self._before is None:
            return
        (stepping, before, update), self._before, found = self._before, None, Snapshot()
        if reduced_elements >= sum(copy.values.numel() for copy in before) > 0:
            self.record.reduced_in_step.update(
                name for bound in stepping.bound for name in bound.golden_names
            )
        self._probe.after_update(stepping, before, update.groups)
        for bound, copy in zip(stepping.bound, before, strict=True):
            self._in_use.after_update(bound, self._binding.copies_in_use(bound), copy)
        _merge(self._message.update, self._sink.take(self._monitor.update(stepping, before)))
        self._monitor.findings(found, self.record.loss_scale)
        if isinstance(self._sink, ReferenceSink):
            add_buffers(
                found, named_buffers(self._binding.model, persistent_only=True), "new_buffer", self.step
            )
            self._message.calls += self._samples.calls
        _merge(self._message.backward, self._sink.take(found))
        self.optimizer_steps += 1
        if self._stepped >= self._binding.numbers:
            self._end_step()

    def _end_step(self, stop: bool = True) -> None:
        record, model, snapshot = self.record, self._binding.model, Snapshot()
        self._message.taken = self._intake.take()
        if self._draws is not None:
            record.draws, self._message.drawn = self._draws.record, self._draws.drawn
        if self._norms:
            snapshot.add_scalar(key_of("grad_norm", step=self.step), math.hypot(*self._norms))
        else:
            snapshot.not_given.add(key_of("grad_norm", step=self.step))
        _merge(self._message.update, self._sink.take(snapshot))
        updated = self._binding.updated_dtypes()
        record.precision, record.asked_for = precision_of_step(model, self._device, updated, self._conditions)
        if not self._conditions.lifted_before_training:
            record.casts_down = dtype_names(self._conditions.lifted)
        record.reduction = reduction_dtypes(model, self._conditions)
        record.had_dropout, record.met_ties = self._conditions.had_dropout, self._probe.ties.met_one
        record.unoptimized = self._binding.unoptimized()
        self._binding.outside.note_calls(record)
        record.state = self._state() if self._plan.saves else None
        self._sink.finish()
        if isinstance(self._sink, ReferenceSink):
            self._message.norms, self._sink.norms = self._sink.norms, {}
        if self.step <= DETAILED_STEPS:
            self._message.footprint = footprint_on(self._device)
        is_last = self.step == self._plan.steps
        if is_last and self._entry is not None and self._last_arguments:
            found = interacting_module(model, self._entry, self._last_arguments)
            record.interacting_module = found or record.interacting_module
        if is_last:
            advances = record.scheduler_steps
            record.schedule, record.scheduler_steps = self._schedules.run_ahead(self.step), advances
        send(self._folder, self.step, *self._place, self._message)
        if is_last and stop:
            wait_to_be_stopped(self._folder)
        self._averages.after_update(self._binding.is_exact)
        self._begin_step(self.step + 1)
        self._begin_draws()


def _generators() -> tuple[object, ...]:
    return (python_generators(), *(state.numpy().tobytes() for state in generator_states()))


def _dropout_settings(model: nn.Module) -> list[float]:
    return [value for module in model.modules() for value in vars(module).values() if type(value) is float]


def _all_pieces(snapshot: Snapshot) -> list[Piece]:
    return [piece for pieces in snapshot.pieces.values() for piece in pieces]


def _merge(sums: RankSums, later: RankSums) -> None:
    for key in later.parts:
        sums.problems.pop(key, None)
    sums.parts.update(later.parts)
    sums.problems.update(later.problems)
    sums.not_given.update(later.not_given)
