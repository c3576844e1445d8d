"""Round what a script would hold in bf16 or FP8. Tensors keep their dtypes, so any script can run under it."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from gradsnap.frameworks.quantized import is_quantized
from gradsnap.observe.perturb.emulation import PRODUCTS, TOKEN_SUMS, one_thread
from gradsnap.observe.plan import Probe

aten = torch.ops.aten
_ROUNDED_TOO = {
    aten.embedding,
    aten.native_layer_norm,
    aten.native_group_norm,
    aten.native_batch_norm,
    aten._fused_rms_norm,
    aten._softmax,
}
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Rounding(TorchDispatchMode):
    """Each probe rounds on its own grid, and repeatably, so that a recomputed block gives what it gave before."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._grid, self._fp8 = 1 + probe.seed * 0.618 % 1, probe.noise == "fp8"
        self._is_on = self._has_engine = False
        # For FP8, the largest value of each operand in the last pass, by its place among that pass's.
        self._largest: dict[tuple[bool, int], Tensor] = {}
        self._place = (False, 0)  # whether in the backward pass, and how many operands that pass has had
        self._last_factors: tuple[Tensor, ...] = ()  # of a batched product in the backward pass
        if kernels := sys.modules.get("transformer_engine_torch"):
            for name in ("generic_gemm", "te_general_grouped_gemm"):  # which bypass torch's dispatcher
                setattr(kernels, name, functools.partial(self._engine_product, getattr(kernels, name)))

    @contextlib.contextmanager
    def in_pass(self, weights: Iterable[Tensor]) -> Iterator[None]:
        """Around a pass. Matrices are rounded where they are multiplied, and the other `weights` here."""
        with torch._C.DisableTorchFunction(), temporarily_clear_interpreter_stack():
            others = (values for values in weights if values.ndim != 2 and not is_quantized(values))
            rests = [(values.data, values - self._round(values)) for values in others]
            for values, rest in rests:
                values.sub_(rest)
        self._is_on = True
        try:
            with self:
                yield
        finally:
            self._is_on, self._last_factors = False, ()
            with temporarily_clear_interpreter_stack():
                for values, rest in rests:  # which is exact
                    values.add_(rest)

    def _round(self, values: Tensor) -> Tensor:
        if is_quantized(values) or values.numel() < 2 or values.layout != torch.strided:
            return values
        return (values.float() / self._grid).bfloat16().float().mul_(self._grid).to(values.dtype)

    def _through_fp8(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """With delayed scaling, the roughest recipe: the first pass is not scaled, and a value that grows saturates."""
        if is_quantized(values) or not values.numel() or values.layout != torch.strided:
            return values
        was_backward, count = self._place
        place = self._place = (_in_backward(), count + 1 if _in_backward() == was_backward else 1)
        wide, most = values.detach().float(), torch.finfo(dtype).max
        largest = wide.abs().max().clamp(min=1e-30)
        scale = most / self._largest.get(place, most) / self._grid
        self._largest[place] = largest
        return (wide * scale).clamp_(-most, most).to(dtype).float().div_(scale).to(values.dtype)

    def _as_fused_attention(self, result: Tensor, weights: Tensor) -> Tensor:
        """A fused kernel takes each query's mean gradient from its rounded output, so that the scores' sum to no zero.

        Where tokens are much alike, so are their outputs' rounding errors, which then add up over the batch. That is by
        far the largest error in the gradients of queries and keys.
        """
        gradient, values = self._last_factors  # the output's gradient, and the values transposed
        shape = (*gradient.shape[:2], values.shape[2])
        of_keys = weights[..., : shape[2]]  # less an attention sink's
        if of_keys.shape[-1] != shape[2] or of_keys.numel() != math.prod(shape):
            return result
        output = of_keys.reshape(shape) @ values.mT
        error = (gradient * (output - self._round(output))).sum(-1)
        return result + weights * error.view(*weights.shape[:-1], 1)

    def _operand(self, values: Tensor) -> Tensor:
        if self._fp8 and values.ndim == 2 and not self._has_engine:
            return self._through_fp8(values, _E4M3 if _in_forward() else _E5M2)
        return self._round(values)

    def _engine_operand(self, dtype: torch.dtype, values: Any) -> Any:
        if not _is_plain(values):
            return values
        return self._through_fp8(values, dtype) if self._fp8 else self._round(values.detach())

    def _engine_product(self, multiply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Transformer Engine's. Its factors are matrices or lists of them, and only the right one may be a gradient."""
        if not self._is_on:
            return multiply(*args, **kwargs)
        left, transposed, right, *others = args
        self._has_engine = True
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            left = tree_map(functools.partial(self._engine_operand, _E4M3), left)
            right = tree_map(
                functools.partial(self._engine_operand, _E4M3 if _in_forward() else _E5M2), right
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
        # Some of its rows are never filled, so no scale could be taken of them.
        if family is aten._grouped_mm:
            return self._round(func(*tree_map_only(Tensor, self._round, args), **kwargs))
        # A product over one term builds a rotary table, which models keep in fp32, as they do masks and positions.
        if family in PRODUCTS and not (family is aten.bmm and args[0].shape[-1] == 1):
            args = tree_map_only(Tensor, self._operand, args)
            if family is aten.bmm and not _in_forward():
                self._last_factors = args
            return tree_map_only(Tensor, self._round, func(*args, **kwargs))
        result = func(*args, **kwargs)
        if family is aten._softmax_backward_data and result.ndim > 2 and self._last_factors:
            return self._as_fused_attention(result, args[1])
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


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _in_forward() -> bool:
    """A block that is recomputed during the backward pass has gradients enabled."""
    return not _in_backward() or torch.is_grad_enabled()
