"""What the monitor asks of an instrument, and the two ways in which one can watch a module."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradsnap.observe.records import StepRecord
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.pieces import Snapshot

Before = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]  # given a call's arguments
After = Callable[[nn.Module, tuple[Any, ...], Any], None]  # given its output, or None if it raised
Watch = Callable[[nn.Module, Before, After], Callable[[], None]]  # returns a function that stops watching


class Instrument:
    """Watches a model, and adds its findings to each step's record. No method is collective."""

    step = 1
    samples: SampleIndex | None = None  # of the forward pass that is running. None in a recomputation

    def begin_step(self, step: int) -> None:
        self.step = step

    def before_forward(self, samples: SampleIndex) -> None:
        self.samples = samples

    def after_forward(self) -> None:
        self.samples = None

    def before_backward(self, loss: Tensor | None) -> None:
        """`loss` is None where it is not one tensor."""

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        """Hand over what was seen since the last call. Gradients that were seen still carry `loss_scale`."""


def with_hooks(module: nn.Module, before: Before, after: After) -> Callable[[], None]:
    """A `Watch` through torch's own hooks."""
    stack = contextlib.ExitStack()
    stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
    stack.enter_context(module.register_forward_hook(after, always_call=True))
    return stack.close


class CallTable:
    """A `Watch` for whoever sees every module's call. It leaves nothing on a model that is not ours.

    A hook would be copied, pickled, scripted and compiled with it.
    """

    def __init__(self) -> None:
        self._watched: dict[int, list[tuple[Before, After]]] = {}  # by id, since a module may not be hashable

    def __call__(self, module: nn.Module, before: Before, after: After) -> Callable[[], None]:
        pairs = self._watched.setdefault(id(module), [])
        pairs.append((before, after))
        return functools.partial(pairs.remove, (before, after))

    def call(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        pairs, output = self._watched.get(id(module), []), None
        for before, _ in pairs:
            before(module, args, kwargs)
        try:
            output = call(module, *args, **kwargs)
        finally:
            for _, after in reversed(pairs):
                after(module, args, output)
        return output
