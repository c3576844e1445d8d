"""What a strategy, backend or layout is told about its run."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from gradsnap.golden.reader import Reader
from gradsnap.golden.task_kinds import TASKS
from gradsnap.observe.snapshot.loading import load_weights
from gradsnap.observe.snapshot.mapping import Mapping
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.precision import Precision
from gradsnap.sources.builtin.matrix import RunSpec
from gradsnap.sources.builtin.mesh import Place
from gradsnap.sources.builtin.registry import plugged_over_notes

Batch = dict[str, Any]
T = TypeVar("T")
_NOT_YET_LOADED = 0.0123


def accepts_meta(function: T) -> T:
    """Mark a strategy or backend that can work on meta parameters, so that ranks load only their shards."""
    vars(function)["accepts_meta"] = True
    return function


@dataclass
class Hooks:
    around_forward: list[Callable[[], AbstractContextManager[Any]]] = field(default_factory=list)
    before_step: list[Callable[[], None]] = field(default_factory=list)
    after_backward: list[Callable[[], None]] = field(default_factory=list)
    after_optimizer: list[Callable[[], None]] = field(default_factory=list)


@dataclass
class Needs:
    autocast: bool = True  # off where the strategy has its own mixed-precision policy


class Context(Place):
    """Rows are split over `dp_size` ranks, and a strategy must average gradients over them, as DDP does."""

    def __init__(self, run: RunSpec, precision: Precision, reader: Reader, device: torch.device) -> None:
        super().__init__(run, device)
        self.run, self.precision, self.reader = run, precision, reader
        self.task = TASKS[reader.manifest.task.kind]
        self.weight_dtype: torch.dtype = getattr(torch, precision.weights)
        self.compute_dtype: torch.dtype = getattr(torch, precision.compute)
        self.mapping, self.hooks, self.needs = Mapping(), Hooks(), Needs()
        self.notes = plugged_over_notes(self.axes, run.backend)
        self.failure_notes: list[str] = []  # reported only if the run fails
        self.cleanup = ExitStack()  # unwound when the run ends
        self.batch: Batch | None = None  # the micro-batch whose forward pass is running
        self.resumes: RunSpec | None = None  # the run whose checkpoint this one loads
        self._shared: dict[type, Any] = {}

    def shared(self, kind: type[T]) -> T:
        """This run's one instance of `kind`: settings that their reader defines, and that other parts fill in."""
        return self._shared.setdefault(kind, kind())

    def load_weights(self, model: nn.Module) -> None:
        """Load the golden's weights into `model`, through `self.mapping`.

        A run that resumes gets a constant in their place, so that only its checkpoint can make it right.
        """
        if self.resumes is None:
            return load_weights(model, self.reader, self.mapping)
        for bound in Parameters(model, self.reader.manifest, self.mapping).bound:
            for held in (bound.storage.weight(), *bound.storage.copies()):
                held.values.fill_(_NOT_YET_LOADED)

    @contextlib.contextmanager
    def forward_pass(self, batch: Batch) -> Iterator[None]:
        with ExitStack() as stack:
            self.batch = batch
            stack.callback(setattr, self, "batch", None)
            if self.precision.mixed and self.needs.autocast:
                stack.enter_context(torch.autocast(self.device.type, self.compute_dtype))
            for make in self.hooks.around_forward:
                stack.enter_context(make())
            yield
