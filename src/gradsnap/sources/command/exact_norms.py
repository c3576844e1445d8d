"""Have a CPU add up a gradient's norm as precisely as a GPU does.

Its own fp32 sum is off by 0.01% for a million elements, and by another amount for their shards. Clipping would hand
that to every update, and two correct runs' weights would drift apart.
"""

import contextlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gradsnap.sources.command.operator_mode import OperatorMode

aten = torch.ops.aten


def exact_norms(tensors: Iterable[Tensor]) -> AbstractContextManager[Any]:
    if torch.compiler.is_compiling() or not any(tensor.is_cpu for tensor in tensors):
        return contextlib.nullcontext()
    return _WideNorms()


class _WideNorms(OperatorMode):
    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten._foreach_norm.Scalar:
            return [_norm(values, *args[1:2], **kwargs) for values in args[0]]
        return (_norm if func is aten.linalg_vector_norm.default else func)(*args, **kwargs)


def _norm(values: Tensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    if values.is_cpu and values.dtype == torch.float32 and dtype in (None, torch.float32):
        return aten.linalg_vector_norm.default(values, *args, dtype=torch.float64, **kwargs).float()
    return aten.linalg_vector_norm.default(values, *args, dtype=dtype, **kwargs)
