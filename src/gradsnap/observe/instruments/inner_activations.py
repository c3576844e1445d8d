"""Sketches of the modules inside the blocks, in the first step.

There are many, so tokens are mixed as well as features. Each key has a row for the module's input and
one for its output, which is zero where it could not be sketched. Keys come in the order that modules finish.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import _disable_current_modes

from gradsnap.golden.keys import DIAGNOSTIC_KINDS, key_of, parse_key
from gradsnap.launch import collective
from gradsnap.observe.instruments.projection import SKETCH_WIDTH, project, signs
from gradsnap.observe.snapshot.layout import RowLayout
from gradsnap.observe.snapshot.mapping import Mapping
from gradsnap.observe.snapshot.outputs import Outputs
from gradsnap.observe.snapshot.pieces import Piece
from gradsnap.sources.builtin.blockwise import BlockByBlock
from gradsnap.sources.builtin.context import Context

_TOKEN_MIXTURES = 4
_PLAIN = (Tensor, AsyncCollectiveTensor)
_INPUT, _OUTPUT = range(2)
Place = tuple[str, str, int]  # kind, module and side


class _Share(NamedTuple):
    """What one micro-batch adds to each sketch."""

    rows: tuple[int, ...]
    sums: dict[Place, np.ndarray]


class InnerTracer:
    def __init__(self, modules: dict[str, nn.Module], context: Context, layout: RowLayout) -> None:
        self._context, self._layout, manifest = context, layout, context.reader.manifest
        self._count = int((layout.stored_rows(layout.positions([*range(layout.rows)])) >= 0).sum())
        # For each micro-batch, its positions, and each token's sketch.
        self._batches: dict[int, tuple[Tensor, dict[Place, Tensor]]] = {}
        self._finished: dict[str, None] = {}
        self._hooks, self._blocks = [], context.shared(BlockByBlock)
        self._recording = not manifest.keys("grad")
        blocks = tuple(f"{name}." for name in manifest.boundaries)
        names = (
            modules
            if self._recording
            else [parse_key(key).name for key in manifest.keys("activation", step=1)]
        )
        names = [name for name in names if name.startswith(blocks)]
        self._active = bool(names) and not context.run.compile  # the same on every rank
        # Under a mapping, a module of the same name may lay its features out in another way.
        for name in names if self._active and context.mapping == Mapping() else ():
            if name in modules and not isinstance(modules[name], torch.jit.ScriptModule):
                enter, leave = (functools.partial(hook, name) for hook in (self._enter, self._leave))
                self._hooks.append(modules[name].register_forward_pre_hook(enter, with_kwargs=True))
                self._hooks.append(modules[name].register_forward_hook(leave))

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        # Tracing inside compiled code would break its graph, and so change what is under test.
        if not torch.compiler.is_compiling():
            self._keep(name, _INPUT, args or [v for v in kwargs.values() if isinstance(v, Tensor)][:1])

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._keep(name, _OUTPUT, output if isinstance(output, tuple) else [output])
            self._finished[name] = None

    def _keep(self, name: str, side: int, values: Any) -> None:
        batch = self._context.batch
        if batch is None or not values or self._blocks.recomputing:
            return
        positions = batch["positions"]
        leading = positions.shape[: self._layout.leading_axes(positions.ndim)]
        count, first = leading.numel(), values[0]

        def fits(value: Any) -> bool:
            plain = type(value) in _PLAIN and value.layout == torch.strided and not value.is_nested
            if not plain or not value.is_floating_point() or value.ndim != first.ndim or not value.numel():
                return False
            return value.shape[: len(leading)] == leading or value.shape[:-1] == (count,)

        def sketch(value: Tensor) -> Tensor:
            with _disable_current_modes():  # under a probe's, these many small products are slow
                return project(value.detach().reshape(count, -1), SKETCH_WIDTH)

        if not fits(first):
            return
        _, sketches = self._batches.setdefault(id(batch), (positions, {}))
        # A second tensor, such as a residual or a router's weights, counts too.
        sketches["activation", name, side] = functools.reduce(torch.add, map(sketch, filter(fits, values)))
        if first.requires_grad:
            place = ("activation_grad", name, side)
            first.register_hook(lambda grad: None if grad is None else sketches.update({place: sketch(grad)}))

    def drain(self, outputs: Outputs, gradient_divisor: float) -> None:
        """Collective."""
        while outputs.step > 1 and self._hooks:
            self._hooks.pop().remove()
        batches, self._batches = self._batches, {}
        if outputs.step > 1 or not self._active:
            return
        shares = [self._mix(positions, sketches) for positions, sketches in batches.values()]
        totals = self._add_up([share for held in collective.gather(shares) for share in held])
        blank = np.zeros(_TOKEN_MIXTURES * SKETCH_WIDTH) if self._recording else None
        for kind in DIAGNOSTIC_KINDS:
            divisor = gradient_divisor if kind == "activation_grad" else 1.0
            for name in self._finished:
                if (kind, name, _INPUT) in totals or (kind, name, _OUTPUT) in totals:
                    rows = [totals.get((kind, name, side), blank) for side in (_INPUT, _OUTPUT)]
                    values = torch.from_numpy(np.stack([row for row in rows if row is not None]))
                    outputs.snapshot.add(
                        key_of(kind, name), Piece(values, (int(rows[0] is None), 0), divisor)
                    )

    def _mix(self, positions: Tensor, sketches: dict[Place, Tensor]) -> _Share:
        rows = self._layout.stored_rows(positions)
        real = rows >= 0
        weights = signs(self._count, _TOKEN_MIXTURES, rows.device, torch.float64)[rows[real]]
        mixed = weights.T @ torch.stack([*sketches.values()]).cpu().double()[:, real]
        return _Share(tuple(rows[real].tolist()), dict(zip(sketches, mixed.flatten(1).numpy(), strict=True)))

    def _add_up(self, shares: list[_Share]) -> dict[Place, np.ndarray]:
        """The sketches that cover every token once."""
        by_rows: dict[tuple[int, ...], dict[Place, np.ndarray]] = {}
        split = set()
        for rows, sums in shares:
            known = by_rows.setdefault(rows, {})
            # Ranks that differ on the same tokens hold shards or partial sums.
            split |= {p for p in sums.keys() & known.keys() if not np.array_equal(known[p], sums[p], True)}
            known.update(sums)
        parts: dict[Place, list[tuple[int, np.ndarray]]] = {}
        for rows, sums in by_rows.items():
            for place in sums.keys() - split:
                parts.setdefault(place, []).append((len(rows), sums[place]))
        return {
            place: np.sum([values for _, values in found], axis=0)
            for place, found in parts.items()
            if sum(count for count, _ in found) == self._count
        }
