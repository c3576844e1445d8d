"""Sketches of what the built-in step's modules take and give, in both directions. They only locate a failure.

Tokens are mixed as well as features, so a sketch is 16 numbers that add up over micro-batches and ranks.
A module inside a block has one key, in the first step, with a row for its input and one for its output. A row
that could not be sketched is zero. Keys come in the order in which modules finish.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import _disable_current_modes

from gradsnap.golden.keys import DIAGNOSTIC_KINDS, key_of, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.instruments.instrument import Instrument, with_hooks
from gradsnap.observe.instruments.projection import SKETCH_WIDTH, project, signs_at
from gradsnap.observe.records import ModuleSums, StepRecord
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.pieces import Piece, Snapshot

_TOKEN_MIXTURES = 4
_SLAB_ELEMENTS = 2**24  # so that widening a large output costs little memory
_PLAIN = (Tensor, AsyncCollectiveTensor)
_INPUT, _OUTPUT = range(2)
Place = tuple[str, str, int]  # kind, module and side


class ModuleSketches(Instrument):
    def __init__(self, modules: dict[str, nn.Module], names: Iterable[str]) -> None:
        """The modules of these names are watched, in the first step."""
        self._finished: dict[str, None] = {}
        # For each micro-batch: its tokens' sketches that are not mixed yet, and the sums of those that are.
        self._unmixed: dict[SampleIndex, dict[Place, Tensor]] = {}
        self._sums: dict[SampleIndex, dict[Place, np.ndarray]] = {}
        self._stop = [
            with_hooks(modules[name], *(functools.partial(f, name) for f in (self._enter, self._leave)))
            for name in names
            if name in modules and not isinstance(modules[name], torch.jit.ScriptModule)
        ]

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        while step > 1 and self._stop:
            self._stop.pop()()

    def before_forward(self, samples: SampleIndex) -> None:
        super().before_forward(samples)
        self._mix()

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        # Watching inside compiled code would break its graph, and so change what is under test.
        if not torch.compiler.is_compiling():
            self._keep(name, _INPUT, args or [v for v in kwargs.values() if isinstance(v, Tensor)][:1])

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._keep(name, _OUTPUT, output if isinstance(output, tuple) else [output])

    @torch.compiler.disable
    def _keep(self, name: str, side: int, values: Any) -> None:
        samples = self.samples
        if samples is None or samples.tokens is None or not values:
            return
        if side == _OUTPUT:
            self._finished[name] = None
        if not self._fits(first := values[0], samples.shape):
            return
        sketches = self._unmixed.setdefault(samples, {})
        # A second tensor, such as a residual or a router's weights, counts too.
        alike = [v for v in values if self._fits(v, samples.shape) and v.ndim == first.ndim]
        each = (self._sketch(value, samples.shape) for value in alike)
        sketches["activation", name, side] = functools.reduce(torch.add, each)

        def keep_gradient(gradient: Tensor | None) -> None:
            if gradient is not None:
                sketch = self._sketch(gradient, samples.shape)
                self._unmixed.setdefault(samples, {})["activation_grad", name, side] = sketch

        if first.requires_grad:
            first.register_hook(keep_gradient)

    def _fits(self, value: Any, leading: tuple[int, ...]) -> bool:
        """Whether it has a row for each token."""
        plain = type(value) in _PLAIN and value.layout == torch.strided and not value.is_nested
        if not plain or not value.is_floating_point() or not value.numel():
            return False
        return value.shape[: len(leading)] == leading or value.shape[:-1] == (math.prod(leading),)

    def _sketch(self, value: Tensor, leading: tuple[int, ...]) -> Tensor:
        # A probe's modes would slow these small products, and a checkpoint's would count them.
        with _disable_current_modes():
            rows = value.detach().reshape(math.prod(leading), -1)
            if rows.numel() <= _SLAB_ELEMENTS:
                return project(rows, SKETCH_WIDTH)
            slabs = rows.split(max(1, _SLAB_ELEMENTS // rows.shape[1]))
            return torch.cat([project(slab, SKETCH_WIDTH) for slab in slabs])

    def _mix(self) -> None:
        unmixed, self._unmixed = self._unmixed, {}
        for samples, sketches in unmixed.items():
            assert samples.tokens is not None
            real = samples.tokens >= 0
            with _disable_current_modes():
                weights = signs_at(samples.tokens[real], _TOKEN_MIXTURES).double()
                stacked = torch.stack([sketch.cpu() for sketch in sketches.values()])
                mixed = (weights.T @ stacked.double()[:, real]).flatten(1).numpy()
            self._sums.setdefault(samples, {}).update(zip(sketches, mixed, strict=True))

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        self._mix()
        for samples, sums in self._sums.items():
            assert samples.tokens is not None
            unscaled = {at: v / loss_scale if at[0] == "activation_grad" else v for at, v in sums.items()}
            tokens = tuple(samples.tokens[samples.tokens >= 0].tolist())
            record.module_sums.append(ModuleSums(tokens, unscaled))
        record.module_order |= self._finished
        self._sums, self._finished = {}, {}


def held_boundaries(manifest: Manifest, modules: dict[str, nn.Module]) -> list[str]:
    """A pipeline stage may keep an empty module in the place of another stage's."""
    return [
        name
        for name in manifest.boundaries
        if name in modules and any(True for _ in modules[name].parameters())
    ]


def inner_modules(manifest: Manifest, modules: dict[str, nn.Module]) -> list[str]:
    """The names of those inside the blocks that the golden has, or will have."""
    names = [parse_key(key).name for key in manifest.keys("activation", step=1)]
    blocks = tuple(f"{name}." for name in manifest.boundaries)
    return [name for name in (names if manifest.keys("grad") else modules) if name.startswith(blocks)]


def add_module_sums(
    snapshot: Snapshot,
    ranks: list[StepRecord],
    step: int,
    token_count: int,
    is_reference: bool = False,
) -> None:
    """Add the sketches that cover each of the step's tokens once."""
    totals = _add_up([sums for rank in ranks for sums in rank.module_sums], token_count)
    blank = np.zeros(_TOKEN_MIXTURES * SKETCH_WIDTH)
    for kind in DIAGNOSTIC_KINDS:
        for name in dict.fromkeys(name for rank in ranks for name in rank.module_order):
            for side in (_INPUT, _OUTPUT):
                values = totals.get((kind, name, side))
                if values is None and is_reference and (kind, name, 1 - side) in totals:
                    values = blank
                if values is not None:
                    snapshot.add(key_of(kind, name, step), Piece(torch.from_numpy(values[None]), (side, 0)))


def _add_up(micro_batches: list[ModuleSums], token_count: int) -> dict[Place, np.ndarray]:
    by_tokens: dict[tuple[int, ...], dict[Place, np.ndarray]] = {}
    split = set()
    for tokens, sums in micro_batches:
        known = by_tokens.setdefault(tokens, {})
        # Ranks that differ on the same tokens hold shards or partial sums.
        split |= {p for p in sums.keys() & known.keys() if not np.array_equal(known[p], sums[p], True)}
        known.update(sums)
    parts: dict[Place, list[tuple[int, np.ndarray]]] = {}
    for tokens, sums in by_tokens.items():
        for place in sums.keys() - split:
            parts.setdefault(place, []).append((len(tokens), sums[place]))
    return {
        place: np.sum([values for _, values in found], axis=0)
        for place, found in parts.items()
        if sum(count for count, _ in found) == token_count
    }
