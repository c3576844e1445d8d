"""Summarise what one rank holds between two steps, so that a checkpoint's losses can be named."""

import collections
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradsnap.frameworks.adapter import FlatRange, Held
from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import named_modules, storage_of
from gradsnap.observe.instruments.projection import factors
from gradsnap.observe.monitor import learning_rates
from gradsnap.observe.records import Mark, Marks, State
from gradsnap.observe.snapshot.buffers import named_buffers
from gradsnap.observe.snapshot.parameters import Bound, Parameters

_WINDOW_ELEMENTS = 2**23
_LOW = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NOT_SETTINGS = ("lr", "initial_lr", "step")


@torch.no_grad()
def summarize(model: nn.Module, parameters: Parameters, optimizers: Iterable[Optimizer]) -> State:
    """Not collective. The caller adds what only its loop knows: the loss scale, and its place."""
    state, optimizers = State(), list(optimizers)
    moments = _Moments(optimizers)
    for bound in parameters.bound:
        weight = bound.storage.weight()
        for kind, held in [("", weight), *moments.of(bound, weight)]:
            for name, piece in (pair for placed in parameters.place(bound, held) for pair in placed.pieces):
                marks, key = (state.moments, f"{kind}/{name}") if kind else (state.weights, name)
                _add(marks, key, piece.values, piece.offset)
    state.moments_hidden = moments.any_hidden()
    holders = collections.Counter(tuple(bound.golden_names) for bound in parameters.bound)
    tied = {name for name, entry in parameters.manifest.parameters.items() if entry.aliases}
    state.untied = {name for names, count in holders.items() for name in names if count > 1} & tied
    for name, buffer in named_buffers(model, persistent_only=True).items():
        for box in storage_of(name, buffer).weight().boxes():
            _add(state.buffers, name, box.values, box.offset)
    for name, values in _fp8_scaling(model):
        _add(state.fp8_scaling, name, values, (0,) * values.ndim)
    for optimizer in optimizers:
        _add_numbers(state, optimizer)
    return state


def _add_numbers(state: State, optimizer: Optimizer) -> None:
    holders = (*optimizer.state.values(), *optimizer.param_groups)
    counters = (held["step"] for held in holders if isinstance(held, dict) and "step" in held)
    state.step_counts |= {float(to_local(c) if isinstance(c, Tensor) else c) for c in counters}
    state.learning_rates |= learning_rates(optimizer.param_groups)
    for group in optimizer.param_groups:
        for name, value in group.items():
            numbers = value if isinstance(value, tuple | list) else [value]
            is_number = (isinstance(number, Real) and not isinstance(number, bool) for number in numbers)
            if name not in _NOT_SETTINGS and numbers and all(is_number):
                state.settings.setdefault(name, set()).add(", ".join(f"{number:.9g}" for number in numbers))


class _Moments:
    """Finds a weight's part of the optimizer's state, also where the optimizer steps a flat buffer of weights."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        entries = [entry for optimizer in optimizers for entry in optimizer.state.items()]
        entries = [(stepped, held) for stepped, held in entries if isinstance(stepped, Tensor)]
        self._states = {id(stepped): held for stepped, held in entries}
        self._claimed: set[int] = set()
        self._by_memory: dict[int, list[Tensor]] = {}
        for stepped, _ in entries:
            if type(stepped) in (Tensor, nn.Parameter) and stepped.ndim == 1:
                self._by_memory.setdefault(stepped.untyped_storage().data_ptr(), []).append(stepped)

    def of(self, bound: Bound, weight: Held) -> Iterator[tuple[str, Held]]:
        values = weight.values
        if not values.numel():
            return
        parameter = bound.storage.parameter
        if id(parameter) in self._states and to_local(parameter).numel() == values.numel():
            for name, own in self._like(parameter):
                yield name, weight._replace(values=own.reshape(values.shape))
            return
        if not isinstance(weight, FlatRange):
            return
        for flat in self._by_memory.get(values.untyped_storage().data_ptr(), []):
            at = values.storage_offset() - flat.storage_offset()
            if 0 <= at <= len(flat) - len(values):
                for name, whole in self._like(flat):
                    yield name, weight._replace(values=whole[at : at + len(values)])

    def any_hidden(self) -> bool:
        """Whether some state belongs to no weight that was asked for."""
        unclaimed = (held for key, held in self._states.items() if key not in self._claimed)
        tensors = (value for held in unclaimed for value in held.values() if isinstance(value, Tensor))
        return any(value.ndim and to_local(value).any() for value in tensors)

    def _like(self, stepped: Tensor) -> Iterator[tuple[str, Tensor]]:
        self._claimed.add(id(stepped))
        for name, value in self._states[id(stepped)].items():
            if (
                name != "step"
                and isinstance(value, Tensor)
                and to_local(value).shape == to_local(stepped).shape
            ):
                yield str(name), to_local(value)


def _fp8_scaling(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Transformer Engine's delayed scaling. Its other recipes keep nothing between steps."""
    for prefix, module in named_modules(model):
        meta: Any = vars(module).get("fp8_meta", {})
        for direction in ("scaling_fwd", "scaling_bwd"):
            for name in ("scale", "amax_history"):
                if isinstance(values := getattr(meta.get(direction), name, None), Tensor):
                    yield f"{prefix}.{direction}.{name}", values


def _add(marks: Marks, name: str, values: Tensor, offset: tuple[int, ...]) -> None:
    if not values.numel() or values.is_complex():
        return
    box = (tuple(map(int, offset)), tuple(values.shape))
    values, offset = (values, offset) if offset else (values.reshape(1), (0,))
    squares, mixture, fits = 0.0, 0.0, set(_LOW)
    rows = max(1, _WINDOW_ELEMENTS // values[0].numel())
    for start in range(0, len(values), rows):
        window = values[start : start + rows].double()
        squares += float(window.square().sum())
        fits = {low for low in fits if torch.equal(window.to(_LOW[low]).double(), window)}
        for axis in reversed(range(window.ndim)):
            first = offset[axis] + (start if axis == 0 else 0)
            window = (window * factors(axis, first, window.shape[-1], window.device)).sum(-1)
        mixture += float(window)
    marks.setdefault(name, []).append(Mark(box, squares, mixture, frozenset(fits)))
