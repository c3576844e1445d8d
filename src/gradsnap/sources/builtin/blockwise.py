"""Run a model with one block's weights in memory at a time.

The model's own forward pass and torch's backward pass run as ever. A block gets its weights from the golden as it
starts, keeps nothing, and runs again when the backward pass reaches it. Its gradients are then sketched, or moved to
the host, and freed. What lies outside the blocks, such as a tied embedding and head, stays on the device.
"""

import collections
import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import key_of
from gradsnap.observe.instruments.autograd_graph import graph_nodes
from gradsnap.observe.measure.sketched import add_up
from gradsnap.observe.measure.statistics import Floats
from gradsnap.observe.measure.tiling import tile
from gradsnap.observe.snapshot.buffers import SavedBuffers
from gradsnap.observe.snapshot.loading import allocate, overwrite
from gradsnap.observe.snapshot.mapping import Mapping
from gradsnap.observe.snapshot.parameters import Bound, Parameters
from gradsnap.observe.snapshot.pieces import Piece, Problem, Snapshot
from gradsnap.observe.structure import find_blocks
from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.tasks.placeholders import (
    PlaceholderWatch,
    are_unchanged,
    owned_by_blocks,
    placeholder,
    swapped,
)

_INSTEAD = "Run it whole, with --strategy fsdp2 on enough ranks if it is too large for one."


class _Fetch(torch.autograd.Function):
    """A placeholder's values. Their gradient goes on to the parameter, so that hooks on it still act."""

    @staticmethod
    def forward(ctx: Any, parameter: nn.Parameter, fetch: Callable[[], Tensor]) -> Tensor:
        ctx.fetches = True
        with _disable_current_modes():
            return fetch()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None


class BlockByBlock:
    """A run's `context.shared` instance. It does nothing unless `build` was called."""

    def __init__(self) -> None:
        self.placeholders: dict[int, nn.Parameter] = {}  # by id
        self.recomputing = False
        # Changes a parameter's fp32 weights, given with its number. It must do the same each time.
        self.perturb: Callable[[nn.Parameter, int, Tensor], Tensor] | None = None
        self.rewound: list[random.Random] = []  # so that a block's second run draws what its first did
        # Linear sums of those gradients that are not to be kept whole. By default, the golden's sketches.
        self.sketch: Callable[[Snapshot], dict[str, Floats]] | None = None
        self._sums: dict[str, Floats] = {}
        self._whole: dict[tuple[str, tuple[int, ...]], Tensor] = {}  # by key and offset
        self._problems: dict[str, Problem] = {}
        self._reached: set[str] = set()

    def build(self, model: nn.Module, context: Context, backend: Callable[..., nn.Module]) -> nn.Module:
        """`model` is on the meta device."""
        self._context = context
        if not getattr(backend, "accepts_meta", False):
            self._load(model)
        with PlaceholderWatch(self.placeholders.values()) as watch:
            model = backend(model, context)
        if not isinstance(model, nn.Module):
            raise CouldNotRun(
                f"{context.run.backend} returned {type(model).__name__}. It must return the model."
            )
        if any(parameter.is_meta for parameter in model.parameters()):
            self._load(model)
        else:
            self._require_untouched(model, watch)
            with swapped(model, dict.fromkeys(self.placeholders)):
                allocate(model, context.device)
        if not self.placeholders:
            raise CouldNotRun(f"No block has weights that are left to load block by block. {_INSTEAD}")
        self._attach(model)
        context.notes.append("It ran block by block.")
        return model

    def _load(self, model: nn.Module) -> None:
        context, inside = self._context, owned_by_blocks(model)
        bound = Parameters(model, context.reader.manifest, context.mapping).bound
        # Two that hold the same weight are replicas, whose gradients are compared and not added.
        holders = collections.Counter(name for each in bound for name in each.golden_names)
        alone = (b.storage.parameter for b in bound if all(holders[name] == 1 for name in b.golden_names))
        self.placeholders = {id(p): p for p in alone if id(p) in inside and type(p) is nn.Parameter}
        for parameter in self.placeholders.values():
            if parameter.is_meta:  # in place, for those who hold it
                other = nn.Parameter(placeholder(parameter.shape, parameter.dtype, context.device))
                vars(other).update(vars(parameter))
                torch.utils.swap_tensors(parameter, other.requires_grad_(parameter.requires_grad))
            else:
                parameter.data = placeholder(parameter.shape, parameter.dtype, context.device)
        with swapped(model, dict.fromkeys(self.placeholders)):
            allocate(model, context.device)
            context.load_weights(model)

    def _require_untouched(self, model: nn.Module, watch: PlaceholderWatch) -> None:
        """What a backend does to weights is under test, and would be lost when they are fetched."""
        held = set(map(id, model.parameters()))
        for number, parameter in self.placeholders.items():
            if number not in held or not watch.watches(parameter) or watch.touched(parameter):
                raise CouldNotRun(
                    f"{self._context.run.backend} reads, changes or replaces a block's weights, which are not loaded "
                    f"yet when it runs block by block. {_INSTEAD}"
                )

    def _attach(self, model: nn.Module) -> None:
        context, fetches = self._context, {}
        self._parameters = Parameters(model, context.reader.manifest, context.mapping)
        self._bound = [b for b in self._parameters.bound if id(b.storage.parameter) in self.placeholders]
        for number, bound in enumerate(self._bound):
            parameter = bound.storage.parameter
            fetches[id(parameter)] = functools.partial(self._fetch, number, bound)
            if parameter.requires_grad:
                take = functools.partial(self._take, bound)
                context.cleanup.enter_context(parameter.register_post_accumulate_grad_hook(take))
        for block in dict.fromkeys(find_blocks(model)[1]):
            own = [(p, fetches[id(p)]) for p in block.parameters() if id(p) in fetches]
            # Around its hooks too, which may change what it computes, as those that follow routing do.
            vars(block)["_call_impl"] = self._streamed(block, block._call_impl, own)

    def _streamed(self, block: nn.Module, forward: Any, own: list[tuple[nn.Parameter, Any]]) -> Any:
        def streamed(*args: Any, **kwargs: Any) -> Any:
            def run(*args: Any) -> Any:
                with swapped(block, {id(p): _Fetch.apply(p, fetch) for p, fetch in own}):
                    return forward(*args, **kwargs)

            again = self._again(self._context.batch, [source.getstate() for source in self.rewound])
            buffers = SavedBuffers(block)
            output = checkpoint(
                run, *args, use_reentrant=False, context_fn=lambda: (contextlib.nullcontext(), again)
            )
            if changed := buffers.changed():
                raise CouldNotRun(
                    f"{type(block).__name__} changes its buffer '{next(iter(changed))}', so it cannot run twice, as "
                    f"it must block by block. {_INSTEAD}"
                )
            return output

        return streamed

    @contextlib.contextmanager
    def _again(self, batch: Batch | None, states: list[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for source, state in zip(self.rewound, states, strict=True):
                stack.callback(source.setstate, source.getstate())
                source.setstate(state)
            stack.callback(setattr, self, "recomputing", False)
            self.recomputing = True
            stack.enter_context(self._context.forward_pass(batch or {}))
            yield

    def _fetch(self, number: int, bound: Bound) -> Tensor:
        context, parameter, key = (
            self._context,
            bound.storage.parameter,
            key_of("weight", bound.golden_names[0]),
        )
        entry = context.reader.manifest.tensors[key]
        if entry.seeded and context.mapping == Mapping() and entry.shape == list(parameter.shape):
            values = context.reader.drawn(key, context.device)
        else:
            values, targets = (
                torch.empty(parameter.shape, dtype=torch.float32, device=context.device),
                Snapshot(),
            )
            for placed in self._parameters.place(bound, bound.storage.locate(values)):
                for name, piece in placed.pieces:
                    targets.add(key_of("weight", name), piece)
                if placed.padding is not None:
                    placed.padding.fill_(placed.fill)
            overwrite(targets.pieces, context.reader)
        return (self.perturb(parameter, number, values) if self.perturb else values).to(parameter.dtype)

    def _take(self, bound: Bound, parameter: nn.Parameter) -> None:
        """Once for each micro-batch. Sketches add, as the gradients would have."""
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        snapshot, only = Snapshot(), copy.copy(self._parameters)
        only.bound = [bound]
        with _disable_current_modes():
            only.add_held(snapshot, "grad", 1, [bound.storage.locate(gradient)], 1.0)
            sums = (self.sketch or self._sketch)(snapshot)
            for key, pieces in snapshot.pieces.items():
                if key in sums:
                    self._sums[key] = self._sums.get(key, 0.0) + sums[key]
                    continue
                for piece in pieces:
                    earlier, values = self._whole.get((key, piece.offset)), piece.values.cpu()
                    self._whole[key, piece.offset] = values if earlier is None else earlier + values
        self._problems |= snapshot.problems
        self._reached |= {key_of("grad", name) for name in bound.golden_names}

    def _sketch(self, snapshot: Snapshot) -> dict[str, Floats]:
        entries = self._context.reader.manifest.tensors
        bands = {key: found for key in snapshot.pieces if key in entries and (found := entries[key].bands)}
        tilings = tile(
            {key: snapshot.pieces[key] for key in bands}, {key: entries[key].shape for key in bands}
        )
        for key in (key for key, tiling in tilings.items() if tiling.uncovered_rows):
            snapshot.problems[key] = Problem("missing", f"{tilings[key].uncovered_rows} rows are not held")
        return {key: summed.cells for key, summed in add_up(tilings, bands).items()}

    def require_plain_step(self, loop_is_changed: bool) -> None:
        if self.placeholders and (
            loop_is_changed or self._context.hooks.before_step or self._context.hooks.after_backward
        ):
            raise CouldNotRun(
                f"{self._context.run.backend} acts before or after the step, when no block's weights or gradients "
                f"are in memory, so it cannot run block by block. {_INSTEAD}"
            )

    def require_fetched(self, loss: Tensor) -> None:
        """Refuse a forward pass that computed with a placeholder itself."""
        if not self.placeholders:
            return
        for node in (node for node in graph_nodes(loss) if not getattr(node, "fetches", False)):
            for following, _ in node.next_functions:
                if (parameter := self.placeholders.get(id(getattr(following, "variable", None)))) is not None:
                    name = next(b.names[0] for b in self._bound if b.storage.parameter is parameter)
                    raise CouldNotRun(
                        f"'{name}' is used outside its block's forward pass, or through a reference kept from "
                        f"before, so the model cannot run block by block. {_INSTEAD}"
                    )

    def add_gradients(self, snapshot: Snapshot, divisor: float) -> None:
        """In the place of the gradients that the parameters no longer have."""
        if self.placeholders and not are_unchanged(list(self.placeholders.values())):
            raise CouldNotRun(f"A block's weights were changed while they were not loaded. {_INSTEAD}")
        for key in self._reached:
            snapshot.problems.pop(key, None)
        snapshot.problems |= self._problems
        snapshot.sketches |= {key: torch.from_numpy(sums / divisor) for key, sums in self._sums.items()}
        for (key, offset), values in self._whole.items():
            snapshot.add(key, Piece(values, offset, divisor))
        self._sums, self._whole, self._problems, self._reached = {}, {}, {}, set()

    def leave_out_weights(self, snapshot: Snapshot) -> None:
        """They come straight from the golden each time, and are checked against its checksums."""
        if not self.placeholders:
            return
        for name in (name for bound in self._bound for name in bound.golden_names):
            snapshot.pieces.pop(key_of("weight", name), None)
            snapshot.not_given.add(key_of("weight", name))
