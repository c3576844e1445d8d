"""Whether each clamp, maximum and `where` in a loss ever acted. One that did not was not checked."""

import functools
import operator
from collections import Counter

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from gradsnap.observe.instruments.autograd_graph import graph_nodes
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.records import StepRecord
from gradsnap.observe.snapshot.pieces import Snapshot

_KINDS = {"Clamp": "clamp", "Maximum": "maximum", "Minimum": "minimum", "Where": "where"}


class Branches(Instrument):
    """It reads gradients as they pass, since a node's saved tensors may have to be recomputed."""

    def __init__(self) -> None:
        self._first_of_loss = 0  # autograd numbers its nodes, and a loss's come after the model's
        self._sides: dict[str, tuple[bool, ...]] = {}  # by branch, whether each of its sides has been taken

    def after_forward(self) -> None:
        self._first_of_loss = torch.autograd._get_sequence_nr()

    def before_backward(self, loss: Tensor | None) -> None:
        nodes = (
            sorted(graph_nodes(loss), key=lambda node: node._sequence_nr()) if type(loss) is Tensor else []
        )
        counts = Counter[str]()
        for node in (node for node in nodes if node._sequence_nr() >= self._first_of_loss):
            if kind := next((kind for start, kind in _KINDS.items() if node.name().startswith(start)), None):
                counts[kind] += 1
                node.register_hook(functools.partial(self._note, f"{kind} {counts[kind]}"))

    def _note(self, name: str, passed: tuple[Tensor | None, ...], given: tuple[Tensor | None, ...]) -> None:
        first = next((gradient for gradient in passed if gradient is not None), None)
        if type(first) is not Tensor or given[0] is None or first.shape != given[0].shape:
            return
        # On one side a gradient passes whole, and on the other not at all. A tie halves it.
        with _disable_current_modes():
            matters = given[0] != 0
            sides = bool((matters & (first == given[0])).any()), bool((matters & (first == 0)).any())
        self._sides[name] = tuple(map(operator.or_, sides, self._sides.get(name, sides)))

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        record.branches = {name: all(sides) for name, sides in self._sides.items()}
