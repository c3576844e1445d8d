"""Follow a script through its CUDA graphs. A capture computes nothing, and a replay runs no Python.

So what the watcher would do during a capture is put off, and done in each replay, on the graph's static tensors.
Where it must come between two kernels, as before an optimizer's, the graph is captured in two pieces.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gradsnap.sources.command.patching import wrap

Action = Callable[[], None]


class CudaGraphs:
    def __init__(self, is_followed: Callable[[], bool]) -> None:
        """A graph is left alone while `is_followed` is false, as it is inside a module's call."""
        self._is_followed = is_followed
        self.is_capturing = False
        self.is_warming_up = False  # a library makes passes of its own, on values that mean nothing
        self._piece: torch.cuda.CUDAGraph | None = None  # that is being captured, if it is followed
        self._actions: list[Action] = []  # since the first piece, and with the replays of later ones
        self._begin_piece: Callable[[torch.cuda.CUDAGraph], None] = lambda piece: None

    def install(self) -> None:
        self._end_piece = torch.cuda.CUDAGraph.capture_end
        wrap(torch.cuda.CUDAGraph, "capture_begin", self._begin)
        wrap(torch.cuda.CUDAGraph, "capture_end", self._end)
        wrap(torch.cuda.CUDAGraph, "replay", self._replay)

    def warm_up(self, make_graphs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around a function such as `make_graphed_callables`, whose graphs are replayed inside modules' calls."""
        was_warming_up, self.is_warming_up = self.is_warming_up, True
        try:
            return make_graphs(*args, **kwargs)
        finally:
            self.is_warming_up = was_warming_up

    def put_off(self, action: Action) -> None:
        """Until the piece that is being captured has been replayed."""
        if self._piece is not None:
            self._actions.append(action)

    def put_here(self, action: Action, parameters: Iterable[Tensor]) -> None:
        """Between the kernels so far and the next. It sees the gradients that `parameters` have now."""
        if self._piece is None:
            return
        gradients = [(parameter, parameter.grad) for parameter in parameters]
        self._finish_piece()
        self._piece = torch.cuda.CUDAGraph()
        self._actions += [functools.partial(_with_gradients, action, gradients), self._piece.replay]
        self._begin_piece(self._piece)

    def _finish_piece(self) -> None:
        with warnings.catch_warnings(action="ignore"):  # it may be empty
            self._end_piece(self._piece)  # type: ignore[arg-type]

    def _begin(
        self, begin: Callable[..., None], graph: Any, pool: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        pool = pool or torch.cuda.graph_pool_handle()
        begin(graph, pool, *args, **kwargs)
        self.is_capturing = True
        if self._is_followed():
            self._piece, self._actions = graph, []
            self._begin_piece = lambda piece: begin(piece, pool, *args, **kwargs)

    def _end(self, end: Callable[..., None], graph: Any) -> None:
        self.is_capturing = False
        if self._piece is None:
            return end(graph)
        self._finish_piece()
        graph.gradsnap_actions, self._piece = self._actions, None

    def _replay(self, replay: Callable[..., None], graph: Any) -> None:
        replay(graph)
        if self._is_followed():
            for action in getattr(graph, "gradsnap_actions", ()):
                action()


def _with_gradients(action: Action, gradients: list[tuple[Tensor, Tensor | None]]) -> None:
    """A `zero_grad` later in the capture may have taken them from their parameters."""
    with contextlib.ExitStack() as stack:
        for parameter, gradient in gradients:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = gradient
        action()
