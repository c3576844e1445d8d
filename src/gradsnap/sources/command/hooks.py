"""Where a script's training meets the watcher: its modules' calls, backward passes, clipping and optimizer steps.

Every process that imports torch gets these, so they load little and do nothing until an optimizer exists.
"""

import atexit
import contextlib
import functools
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.observe.plan import Plan
from gradsnap.sources.command.by_hand import HandUpdates, UnwatchedWeights
from gradsnap.sources.command.channel import TRACED_MARK, place, send, wait_to_be_stopped
from gradsnap.sources.command.compiled_callers import (
    compiling_with,
    has_traced_a_call,
    note_traced_call,
    outside_the_graph,
)
from gradsnap.sources.command.conditions import Conditions, skipped_step
from gradsnap.sources.command.cuda_graphs import CudaGraphs
from gradsnap.sources.command.engines.engine import Update
from gradsnap.sources.command.exact_norms import exact_norms
from gradsnap.sources.command.feeding.draws import Draws
from gradsnap.sources.command.feeding.intake import Intake
from gradsnap.sources.command.late_reduction import ReducedElements
from gradsnap.sources.command.living import note_call


class ScriptHooks:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.folder, self.conditions = plan, folder, Conditions(plan.full_precision, folder)
        self.optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = (
            weakref.WeakValueDictionary()
        )
        self._engines: weakref.WeakKeyDictionary[nn.Module, list[Tensor]] = weakref.WeakKeyDictionary()
        self.watcher: Any = None
        self._in_engine = False
        self._inside = False  # a module's call or a backward pass, on any thread
        self._clipping = False
        self._step_depth = 0  # an optimizer may step another, or its parent class
        self._unwatched_backwards, self._unwatched_weights = 0, UnwatchedWeights(folder)
        self._thread: threading.Thread | None = None  # that made an optimizer, and later that trains
        self._reductions: ReducedElements | None = None  # in the optimizer's step that is under way
        self._loans = contextlib.ExitStack()  # of weights, to modules called before training starts
        self.graphs = CudaGraphs(lambda: self._watches() and not (self._inside or self.graphs.is_warming_up))
        self.intake = Intake(plan, folder, self._refusing)
        self.draws = Draws(plan, self.intake, self._watches_draws) if plan.draws else None
        self.by_hand = HandUpdates(self._gradients_are_read) if plan.by_hand else None
        self._call_outside_graph = None
        if plan.splits_graphs:
            self._call_outside_graph = outside_the_graph(self.call_module, bool(plan.probe or plan.traces))

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Our errors go to the supervisor. Raised in the script, they could be caught, or strand other ranks."""
        try:
            yield
        except Exception as error:
            refusal = str(error), ""
            if not isinstance(error, InputError | CouldNotRun):
                refusal = f"gradsnap failed inside rank {place()[0]}.", traceback.format_exc()
            send(self.folder, -1, *place(), refusal)
            wait_to_be_stopped(self.folder)

    @contextlib.contextmanager
    def _ours(self) -> Iterator[None]:
        with (
            compiling_with(None),
            self._refusing(),
            temporarily_clear_interpreter_stack(),  # of torch.func's transforms
            torch.no_grad(),
            self.conditions.pausing(),
        ):
            yield

    def _now_or_in_replays(self, action: Callable[[], object], reads: Sequence[Tensor] | None = None) -> None:
        """In a CUDA graph, one that `reads` some parameters or their gradients keeps its place among the kernels."""

        def act() -> None:
            with self._ours():
                action()

        if not self.graphs.is_capturing:
            act()
        elif reads is None:
            self.graphs.put_off(act)
        else:
            self.graphs.put_here(act, reads)

    @contextlib.contextmanager
    def _outermost(self) -> Iterator[None]:
        self._inside = True
        try:
            yield
        finally:
            self._inside = False

    def add_param_group(self, add: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self.optimizers[id(optimizer)] = optimizer
        if self.watcher is None:
            self._thread = threading.current_thread()
        add(optimizer, *args, **kwargs)

    def add_engine(self, engine: nn.Module, trained: list[Tensor]) -> None:
        self._engines[engine] = trained

    def engine_tensors(self) -> list[Tensor]:
        return [tensor for trained in self._engines.values() for tensor in trained]

    @contextlib.contextmanager
    def _engine_running(self) -> Iterator[None]:
        self._in_engine = True
        try:
            yield
        finally:
            self._in_engine = False

    @contextlib.contextmanager
    def engine_step(self, update: Update) -> Iterator[None]:
        with self._ours():
            self._before_update(update)
        with self._engine_running(), exact_norms(update.tensors):
            yield
        if self.watcher is not None:
            with self._ours():
                self.watcher.after_clipping(update.norm, update.most)
                self.watcher.after_step()
                self.watcher.note_loss_scale(update.next_loss_scale)

    def _watches(self) -> bool:
        return self.watcher is not None and not self._in_engine

    def call_module(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            note_traced_call()
            if self._call_outside_graph is not None and not self._inside:
                return self._call_outside_graph(call, module, *args, **kwargs)
            return call(module, *args, **kwargs)
        if self.graphs.is_warming_up or torch.jit.is_tracing():  # as for TensorBoard's graph
            return call(module, *args, **kwargs)
        if self.graphs.is_capturing:
            if self._inside or not self._watches():
                return call(module, *args, **kwargs)
            if torch.is_grad_enabled():
                self._now_or_in_replays(lambda: self.watcher.note_hidden_forward(module, args, kwargs))
            with self._outermost(), self.watcher.arithmetic(is_captured=True):
                return call(module, *args, **kwargs)
        if self.draws is not None:
            call = functools.partial(self.draws.call, call)
        is_new = bool(self.optimizers or self.watcher) and note_call(module)
        if self._inside:
            return self.watcher.inner_call(call, module, args, kwargs)
        if not self._trains(module) or any(map(_is_empty, args)):
            return call(module, *args, **kwargs)
        with self._ours():
            self.conditions.before_forward()
            self._end_step_by_hand()
        self._start_if_training(module)
        if self.watcher is not None:
            return self._call_watched(call, module, args, kwargs)
        if is_new and self.plan.golden and not self.plan.resumes:
            with self._ours():
                self._lend_weights(module)
        self.conditions.ran_early = True
        return call(module, *args, **kwargs)

    def _call_watched(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Make an outermost call, once training has begun."""
        if not torch.is_grad_enabled():
            self.watcher.note_evaluation(module)
        elif torch._C._are_functorch_transforms_active():
            with self._ours():
                self.watcher.note_hidden_forward(module, args, kwargs)
        else:
            with self._ours():
                args, kwargs, samples = self.watcher.take_arguments(module, args, kwargs)
            with self._outermost():
                return self.watcher.forward(call, module, args, kwargs, samples)
        with self._outermost(), self.watcher.arithmetic():
            return call(module, *args, **kwargs)

    def functional_call(self, call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Within it, the module holds other tensors than its parameters."""
        if not torch.compiler.is_compiling() and self._trains(module):
            self._start_if_training(module)
        return call(module, *args, **kwargs)

    def _start_if_training(self, called: nn.Module) -> None:
        if self.watcher is None and torch.is_grad_enabled():
            with self._ours():
                if any(parameter.requires_grad for parameter in called.parameters()):
                    self._start_watching(called)

    def _start_watching(self, called: nn.Module) -> None:
        optimized = self.engine_tensors() or self._optimized()
        if self.by_hand is not None:
            optimized = self.by_hand.choose(self.plan.by_hand)
        if not optimized:
            return
        from gradsnap.sources.command.watcher import Watcher

        self._thread = threading.current_thread()
        self.conditions.start_training(self.plan.lifts_in_training)
        self._loans.close()
        self.watcher = Watcher(
            self.plan,
            self.folder,
            self.conditions,
            optimized,
            self.optimizers.values,
            called,
            self.intake,
            self.draws,
        )
        atexit.register(self._at_exit)

    def _lend_weights(self, called: nn.Module) -> None:
        from gradsnap.sources.command.placing.lending import lend_weights

        optimized = self.engine_tensors() or self._optimized()
        self._loans.callback(lend_weights(self.plan, self.folder, optimized, called))

    def _at_exit(self) -> None:
        with self._ours():
            self._end_step_by_hand()
            self.watcher.at_exit()

    def _end_step_by_hand(self) -> None:
        if self.by_hand is not None and self.watcher is not None:
            self.by_hand.end_step(self.watcher)

    def _gradients_are_read(self, parameters: list[Tensor]) -> None:
        with self._ours():
            self.watcher.read_gradients(parameters, clip=lambda: None)

    def _optimized(self) -> list[Tensor]:
        return [tensor for optimizer in self.optimizers.values() for tensor in _tensors_of(optimizer)]

    def _trains(self, module: nn.Module) -> bool:
        """Not in a loader, which may run modules as transforms, nor a copy with no values, as for counting FLOPs."""
        if self.intake.is_loading() or _has_no_values(module):
            return False
        if not self.optimizers and self.watcher is None:
            return True
        if threading.current_thread() is self._thread:
            return True
        return not set(map(id, self.engine_tensors() or self._optimized())).isdisjoint(
            map(id, module.parameters())
        )

    def _watches_draws(self) -> bool:
        return bool(self.optimizers or self.by_hand) and not (
            self.conditions.paused or self.graphs.is_capturing or self.graphs.is_warming_up
        )

    def backward(
        self, run: Callable[..., None], tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if self._inside or self.graphs.is_warming_up or _is_empty(tensors):
            return run(tensors, grad_tensors, *args, **kwargs)
        if self.watcher is None:
            self._unwatched_backwards += 1
            if not (self.optimizers or self.by_hand or self.graphs.is_capturing):
                with self._ours():
                    self._unwatched_weights.before_backward()
            return run(tensors, grad_tensors, *args, **kwargs)
        loss = tensors if isinstance(tensors, Tensor) and grad_tensors is None else None
        if self.graphs.is_capturing:
            value = None if loss is None else loss.detach()
            self._now_or_in_replays(lambda: self.watcher.before_backward(value))
            with self._outermost(), self.watcher.arithmetic(is_captured=True):
                return run(tensors, grad_tensors, *args, **kwargs)
        with self._ours():
            self._end_step_by_hand()
            self.watcher.before_backward(loss)
        with self._outermost(), self.watcher.training_pass():
            run(tensors, grad_tensors, *args, **kwargs)
        if self.by_hand is not None:
            with self._ours():
                self.by_hand.after_backward()

    def run_engine(
        self, run: Callable[..., Any], engine: Any, tensors: Any, grad_tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A pass that came by `torch.autograd.grad`, or straight to autograd's engine, as Megatron's do."""
        run = functools.partial(run, engine)
        is_idle = self.watcher is None or self._inside or self.graphs.is_warming_up or self.conditions.paused
        if is_idle or any(map(_is_empty, tensors)):
            return run(tensors, grad_tensors, *args, **kwargs)
        if kwargs.get("accumulate_grad"):
            return self.backward(run, tensors, grad_tensors, *args, **kwargs)
        if not self.plan.probe or torch._C._are_functorch_transforms_active():
            return run(tensors, grad_tensors, *args, **kwargs)
        with self._outermost(), self.watcher.arithmetic(self.graphs.is_capturing):
            return run(tensors, grad_tensors, *args, **kwargs)

    def clip(self, clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """`parameters` may be a module that clips its own, as FSDP1 does."""
        if not self._watches() or self._clipping:
            return clip(parameters, *args, **kwargs)
        if isinstance(parameters, nn.Module):
            tensors = list(parameters.parameters())
        else:
            tensors = parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if self.by_hand is not None:
            with self._ours():
                self.by_hand.stop_waiting()
        again = functools.partial(clip, parameters, *args, **kwargs)
        self._now_or_in_replays(lambda: self.watcher.before_clipping(tensors, again), tensors)
        self._clipping = True
        try:
            with exact_norms(tensors):
                returned = clip(parameters, *args, **kwargs)
        finally:
            self._clipping = False
        named = dict(zip(("max_norm", "total_norm"), args, strict=False)) | kwargs
        norm = named.get("total_norm") if clip.__name__.endswith("with_norm_") else returned
        self._now_or_in_replays(lambda: self.watcher.after_clipping(norm, named.get("max_norm")))
        return returned

    def zero_grad(self, zero: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        zero(*args, **kwargs)
        if self._watches() and not self.graphs.is_warming_up:
            self._now_or_in_replays(self._end_step_by_hand)
            self._now_or_in_replays(self.watcher.after_zero_grad)

    def step_scheduler(self, step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._watches():
            self.watcher.record.scheduler_steps += 1
        step(*args, **kwargs)

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._step_depth += 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        self.conditions.pause(not callable(closure))
        if self._step_depth > 1 or self._in_engine:
            return None
        if not callable(closure):
            return self._now_or_in_replays(
                lambda: self._gradients_are_ready(optimizer), _tensors_of(optimizer)
            )
        pending = [optimizer]

        def watched() -> Any:
            """Lightning runs the forward pass, the backward pass and clipping in here."""
            if not pending and self.watcher is not None:  # as L-BFGS does. That is part of its update
                with self._engine_running(), self._outermost(), self.watcher.arithmetic():
                    return closure()
            loss = closure()
            if pending:
                self.conditions.pause(True)
                with self._ours():
                    self._gradients_are_ready(pending.pop())
            return loss

        return (
            (args, kwargs | {"closure": watched})
            if "closure" in kwargs
            else ((args[0], watched, *args[2:]), kwargs)
        )

    def _gradients_are_ready(self, optimizer: Any) -> None:
        if self.watcher is not None and self._engines:
            raise CouldNotRun(
                f"The script steps its {type(optimizer).__name__} by itself, beside DeepSpeed's or Megatron's own "
                "step, and gradsnap cannot watch both. Call golden.check in the script."
            )
        # A gradient scaler leaves unscaling and skipping to a fused optimizer.
        if self.watcher is not None and getattr(optimizer, "found_inf", None):
            raise skipped_step(self.watcher.step)
        scale = getattr(optimizer, "grad_scale", None)
        divisor = float(scale) if isinstance(scale, Tensor) else 1.0
        groups = [group for group in optimizer.param_groups if group["params"]]
        is_plain = type(optimizer).__module__.startswith("torch.optim.") and scale is None
        may_clip = not is_plain or bool(optimizer._optimizer_step_pre_hooks)
        self._before_update(Update(_tensors_of(optimizer), groups, divisor, may_clip))
        if not is_plain and self.watcher is not None and self.watcher.step == 1 and place()[1] > 1:
            self._reductions = ReducedElements().__enter__()

    def _before_update(self, update: Update) -> None:
        if self.watcher is not None:
            self.watcher.before_step(update)
        elif self._unwatched_backwards:
            if has_traced_a_call():
                (self.folder / TRACED_MARK).touch()
            raise CouldNotRun(
                "The script stepped an optimizer, and had called no nn.Module since it made it, so its starting "
                "weights were never seen. Make the optimizer first, and call the model as model(...)."
            )

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._step_depth -= 1
        self.conditions.pause(self._step_depth > 0)
        if self._watches() and not self._step_depth:
            self._now_or_in_replays(self._weights_are_updated, _tensors_of(optimizer))

    def _weights_are_updated(self) -> None:
        reductions, self._reductions = self._reductions, None
        if reductions is not None:
            reductions.__exit__(None, None, None)
        self.watcher.after_step(reductions.count if reductions else 0)

    def scaler_step(self, step: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        steps = self.watcher and self.watcher.optimizer_steps
        returned = step(scaler, *args, **kwargs)
        if self._watches() and self.watcher.optimizer_steps == steps:
            with self._ours():
                raise skipped_step(self.watcher.step)
        return returned

    def scaler_update(self, update: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
        update(scaler, *args, **kwargs)
        if self._watches():
            self.watcher.note_loss_scale(scaler.get_scale())


def _tensors_of(optimizer: Any) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _is_empty(values: object) -> bool:
    """Whether it stands for a tensor, and has only a shape."""
    is_symbolic = type(values).__name__ in ("FakeTensor", "KerasTensor")
    return is_symbolic or (isinstance(values, Tensor) and values.is_meta)


def _has_no_values(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None and all(map(_is_empty, module.parameters()))
