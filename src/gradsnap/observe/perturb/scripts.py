"""Disturb the reference's arithmetic as correct hardware might, without knowing its code."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from gradsnap.frameworks.adapter import Held
from gradsnap.observe.perturb.discontinuities import FlippedTies
from gradsnap.observe.perturb.emulation import (
    PRODUCTS,
    TOKEN_SUMS,
    FreshRoundings,
    TruncatedAttention,
    one_thread,
    quantize,
)
from gradsnap.observe.perturb.sums import OtherSums
from gradsnap.observe.plan import Plan, Probe
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.observe.snapshot.pieces import Piece
from gradsnap.precision import ROUNDOFF

aten = torch.ops.aten
# Enough to tip roundings in an optimizer that works in bf16, as Muon does.
_GRADIENT_JITTER = 2.0**-19
_ROUNDED_TOO = {
    aten.embedding,
    aten.native_layer_norm,
    aten.native_group_norm,
    aten.native_batch_norm,
    aten._softmax,
}


class _Bfloat16(TorchDispatchMode):
    """Rounds what a bf16 model would hold. Tensors keep their dtypes, so any script can run under it.

    Each probe rounds on its own grid, and repeatably, so that a recomputed block gives what it gave before.
    """

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._grid, self._fp8 = 1 + probe.seed * 0.618 % 1, probe.noise == "fp8"

    def _round(self, values: Tensor) -> Tensor:
        if not values.is_floating_point() or values.numel() < 2 or values.is_sparse:
            return values
        return (values.float() / self._grid).bfloat16().float().mul_(self._grid).to(values.dtype)

    def _operand(self, values: Tensor, is_linear: bool = False) -> Tensor:
        if self._fp8 and (values.ndim == 2 or is_linear):
            return quantize(
                values, torch.float8_e4m3fn if _in_forward() else torch.float8_e5m2, 1 / self._grid
            )
        return self._round(values)

    def foreign_product(self, multiply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """One of Transformer Engine's. Its first and third arguments are matrices, or lists of them."""
        left, transposed, right, *others = args
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            left, right = tree_map(
                lambda v: self._operand(v.detach(), True) if _is_plain(v) else v, (left, right)
            )
            result = multiply(left, transposed, right, *others, **kwargs)
            for product in filter(_is_plain, others[1] if isinstance(left, list) else result[:1]):
                product.data.copy_(self._round(product.data))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        with torch._C.DisableTorchFunction():  # or lifting would undo these roundings
            return self._rounded(func, args, kwargs)

    def _rounded(self, func: Any, args: Any, kwargs: Any) -> Any:
        kwargs, family = kwargs or {}, func.overloadpacket
        if func._schema.is_mutable or not args or not isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        if family in TOKEN_SUMS and args[0].device.type == "cpu" and args[0].dtype == torch.float32:
            with one_thread():  # a CPU adds these up in bf16 itself
                low = tree_map_only(Tensor, lambda a: a.bfloat16() if a.is_floating_point() else a, args)
                return tree_map_only(Tensor, Tensor.float, func(*low, **kwargs))
        if (
            family is aten._grouped_mm
        ):  # some of its rows are never filled, so no scale could be taken of them
            return self._round(func(*tree_map_only(Tensor, self._round, args), **kwargs))
        # A product over one term builds a rotary table, which models keep in fp32, as they do masks and positions.
        if family in PRODUCTS and not (family is aten.bmm and args[0].shape[-1] == 1):
            return tree_map_only(
                Tensor, self._round, func(*tree_map_only(Tensor, self._operand, args), **kwargs)
            )
        result = func(*args, **kwargs)
        covered = (
            torch.Tag.pointwise in func.tags or family in _ROUNDED_TOO or "dot_product" in family.__name__
        )
        if not covered or (_in_forward() and not any(getattr(a, "requires_grad", False) for a in args)):
            return result
        if isinstance(result, tuple):  # a forward kernel's other results are statistics, kept in fp32
            return (
                (self._round(result[0]), *result[1:])
                if _in_forward()
                else tree_map_only(Tensor, self._round, result)
            )
        return self._round(result) if isinstance(result, Tensor) else result


def _is_plain(values: object) -> bool:
    return type(values) in (Tensor, torch.nn.Parameter)


def _through_probe(multiply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, _Bfloat16):
            return mode.foreign_product(multiply, *args, **kwargs)
    return multiply(*args, **kwargs)


def _in_forward() -> bool:
    """A block that is recomputed during the backward pass has gradients enabled."""
    return torch._C._current_graph_task_id() == -1 or torch.is_grad_enabled()


class ScriptProbe:
    """With no probe in the plan, it disturbs nothing."""

    def __init__(self, plan: Plan) -> None:
        self._probe = plan.probe or Probe("fp32", "fp32", 0)
        self.ties = FlippedTies(self._probe.tie_roundoff)
        self._updating = contextlib.ExitStack()
        if plan.probe:
            torch.compiler.set_stance("force_eager")  # compiled code is out of a dispatch mode's reach
        if self._probe.dtype != "fp32" and (kernels := sys.modules.get("transformer_engine_torch")):
            for name in ("generic_gemm", "te_general_grouped_gemm"):  # which bypass torch's dispatcher
                setattr(kernels, name, functools.partial(_through_probe, getattr(kernels, name)))
        if self._probe.truncate_attention:
            OtherSums().__enter__()  # for good, since a loss may be summed outside any module

    def arithmetic(self, is_captured: bool = False) -> AbstractContextManager[Any]:
        if self._probe.dtype != "fp32":
            return _Bfloat16(self._probe)
        if self._probe.flip_ties and not is_captured:  # it reads values, which a capture has not
            return self.ties
        return TruncatedAttention() if self._probe.truncate_attention else contextlib.nullcontext()

    def disturb_weights(self, pieces: list[Piece]) -> None:
        if self._probe.jitter:
            self._jitter(pieces, self._probe.jitter)

    def disturb_gradients(self, pieces: list[Piece]) -> None:
        """Those that the optimizer is about to take."""
        if self._probe.jitter:
            self._jitter(pieces, _GRADIENT_JITTER)
        if self._probe.dtype != "fp32":
            for piece in pieces:
                piece.values.copy_(piece.values.bfloat16())

    def before_update(self, device: torch.device) -> None:
        """An optimizer that computes in a low dtype, as Muon does, rounds otherwise in each layout."""
        if self._probe.jitter:
            generator = torch.Generator(device).manual_seed(self._probe.seed)
            self._updating.enter_context(FreshRoundings(self._probe, generator))

    def after_update(self, stepped: Parameters, before: list[Held], groups: list[dict[str, Any]]) -> None:
        """A compiled or capturable Adam works out 1 - beta ** step in fp32, where most of the digits cancel."""
        self._updating.close()
        given = tree_leaves([group.get("betas") for group in groups])
        betas = [float(beta) for beta in given if isinstance(beta, float | Tensor) and beta < 1]
        if self._probe.jitter and betas:
            # A rounding's typical size, halved by the square root.
            error = ROUNDOFF["fp32"] / math.sqrt(12) / (1 - max(betas)) / 2
            for bound, copy in zip(stepped.bound, before, strict=True):
                bound.storage.weight().values.lerp_(copy.values, error)

    def _jitter(self, pieces: list[Piece], size: float) -> None:
        # A generator of our own leaves the script's draws alone, and replicas get the same noise.
        generators = {
            device: torch.Generator(device).manual_seed(self._probe.seed)
            for device in {p.values.device for p in pieces}
        }
        for values in (piece.values for piece in pieces):
            values.addcmul_(
                values, torch.empty_like(values).uniform_(-size, size, generator=generators[values.device])
            )
