"""Watch one rank's step with dropout on. Nothing here is collective, and the record can be pickled."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.module_tracker import ModuleTracker

from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import named_modules
from gradsnap.golden.keys import parse_key
from gradsnap.observe.instruments.instrument import Instrument, with_hooks
from gradsnap.observe.instruments.projection import factors
from gradsnap.observe.records import DropoutRecord, Recomputed, StepRecord
from gradsnap.observe.snapshot.pieces import Snapshot

aten = torch.ops.aten
_MASKS = (aten.bernoulli, aten.bernoulli_, aten.native_dropout)
_SKETCH_WIDTH = 64
# Masks are told apart by their start, so that rows of other lengths still show one stream of numbers.
_MASK_START, _FEWEST_DROPPED = 1024, 8


class DropoutWatch(Instrument):
    """Enter it before the step's first forward pass, and leave it after its last backward pass.

    Dropout must be on already. While it is entered, torch.compile leaves code uncompiled.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._record, self._tracker = model, DropoutRecord(), ModuleTracker()
        self._running: list[str] = []
        # By what was seen, and its shape: the sketches from forward passes, and those from recomputation.
        self._forward: dict[tuple[str, str, torch.Size], list[Tensor]] = {}
        self._again: list[tuple[tuple[str, str, torch.Size], str, Tensor]] = []
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._generators = generator_states()
        for name, module in dict(named_modules(self._model)).items():
            before, after = functools.partial(self._on_call, name), functools.partial(self._on_return, name)
            self._stack.callback(with_hooks(module, before, after))
        self._stack.enter_context(_Draws(self))
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        """`snapshot` has the step's gradients, once they are reduced."""
        self._record.drew |= not all(map(torch.equal, self._generators, generator_states()))
        worst, departed = dict[str, Recomputed](), []
        stacked = {key: torch.stack([s.cpu() for s in sketches]) for key, sketches in self._forward.items()}
        # A pipeline finds its shapes with a pass over whatever was in memory.
        forward = {key: rows[rows.isfinite().all(1)].numpy() for key, rows in stacked.items()}
        for key, module, sketch in self._again:
            # Any forward pass will do, since a schedule may take micro-batches in any order.
            own = sketch.cpu().numpy()
            if key in forward and len(forward[key]) and np.isfinite(own).all():
                gap = min(distance(own, seen) for seen in forward[key])
                if module not in worst or gap > worst[module].gap:
                    worst[module] = Recomputed(gap, key[1])
                if gap > self._record.limit:
                    departed.append(module)
        self._record.recomputed = {name: worst[name] for name in (*departed, *worst)}
        for name in (key for key in snapshot.pieces if parse_key(key).kind == "grad"):
            for piece in snapshot.pieces[name]:
                box = (tuple(map(int, piece.offset)), tuple(piece.values.shape))
                self._record.gradients[parse_key(name).name, box] = _sketch(piece.unscaled()).cpu().numpy()
        record.dropout = self._record

    @torch.compiler.disable
    def _on_call(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append(name)
        tensors = list(_tensors((args, kwargs)))
        if self._record.data is None and tensors:
            self._record.data = _digest(*map(_sketch, tensors))
        self._see(name, "its input", next(filter(Tensor.is_floating_point, tensors), None), name)

    @torch.compiler.disable
    def _on_return(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._running = self._running[:-1] if self._running[-1:] == [name] else self._running
        self._see(name, "its output", next(filter(Tensor.is_floating_point, _tensors(output)), None), name)

    def on_draw(self, family: Any, result: Any) -> None:
        """Recomputation stops at the last tensor that it needs, which may be a mask that no module returns."""
        values = next(_tensors(result[1] if family is aten.native_dropout else result), None)
        # A backward pass may have random numbers of its own, as for stochastic rounding.
        if values is None or (self._tracker.is_bw and not torch.is_grad_enabled() and family not in _MASKS):
            return
        self._see("", f"what {family.__name__} drew", values, self._running[-1] if self._running else "")
        if family in _MASKS and not self._tracker.is_bw:
            self._record.drew = True
            kept = values.flatten()[:_MASK_START] != 0
            if self._record.mask is None and _FEWEST_DROPPED <= kept.sum() <= len(kept) - _FEWEST_DROPPED:
                self._record.mask = _digest(kept)

    def _see(self, owner: str, what: str, values: Tensor | None, module: str) -> None:
        if values is None:
            return
        if values.dtype in (torch.bfloat16, torch.float16):
            self._record.rounding = max(self._record.rounding, torch.finfo(values.dtype).eps)
        key, sketch = (owner, what, values.shape), _sketch(values)
        if self._tracker.is_bw:
            self._again.append((key, module, sketch))
        else:
            self._forward.setdefault(key, []).append(sketch)


class _Draws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watch: DropoutWatch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            self._watch.on_draw(func.overloadpacket, result)
        return result


def distance(one: np.ndarray, other: np.ndarray, least_norm: float = 0.0) -> float:
    """Between the tensors that two sketches stand for, relative to the larger."""
    return float(np.linalg.norm(one[1:] - other[1:]) / (max(one[0], other[0], least_norm) or 1.0))


def _sketch(values: Tensor) -> Tensor:
    """The norm, and then mixtures that keep distances to within about a tenth."""
    flat = values.detach().flatten().float()
    rows = nn.functional.pad(flat, (0, -len(flat) % _SKETCH_WIDTH)).view(-1, _SKETCH_WIDTH)
    mixtures = (rows * factors(0, 0, len(rows), rows.device).float()[:, None]).sum(0)
    return torch.cat([torch.linalg.vector_norm(flat)[None], mixtures]).double()


def _tensors(values: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(values):
        local = to_local(leaf) if isinstance(leaf, Tensor) else None
        if local is None or local.is_meta or local.is_nested or isinstance(local, FakeTensor):
            continue
        if local.layout == torch.strided and local.numel() and not local.is_complex():
            yield local


def _digest(*tensors: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(repr([values.tolist() for values in tensors]).encode())


def generator_states() -> list[Tensor]:
    """A kernel from outside torch shows its dropout only here."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
