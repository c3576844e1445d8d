"""The error of long fp32 sums, which another kernel or another split adds up in another order."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradsnap.precision import ROUNDOFF

aten = torch.ops.aten
# A CPU adds up each channel's values one by one in channels_last, and in a tree otherwise.
_NORMS = (aten.native_batch_norm, aten.native_batch_norm_backward)
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class OtherSums(TorchDispatchMode):
    """Runs batch norm in the other memory format, and sums an embedding's gradient in two halves.

    A loss or a bias's gradient is moved by one rounding of its terms' size, which is far more if they cancel.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        kwargs, family = kwargs or {}, func.overloadpacket
        if family in _NORMS and args[0].ndim in _FORMATS and args[0].is_cpu:
            return _in_other_format(func, args, kwargs)
        if family is aten.embedding_dense_backward and args[1].numel() > 1 and not args[4]:
            halves = zip(
                args[0].reshape(args[1].numel(), -1).chunk(2), args[1].flatten().chunk(2), strict=True
            )
            return torch.add(*(func(*half, *args[2:], **kwargs) for half in halves))
        result = func(*args, **kwargs)
        if family not in (aten.sum, aten.mean) or {result.dtype, args[0].dtype} != {torch.float32}:
            return result
        terms, in_backward = args[0], torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()
        if terms.numel() > result.numel() and in_backward and family is aten.sum:
            # Terms of one sign may cancel against another call's, as a critic's do on real and fake samples.
            size = func(terms.square(), *args[1:], **kwargs).sqrt().maximum(result.abs())
        elif terms.numel() > result.numel() and terms.requires_grad and not result.ndim:
            size = func(terms.abs(), *args[1:], **kwargs)  # a micro-batch's terms may all have one sign
        else:
            return result
        result.add_(size.nan_to_num(0, 0), alpha=ROUNDOFF["fp32"])
        return result


def _in_other_format(func: Any, args: Any, kwargs: Any) -> Any:
    first = args[0]
    other = _FORMATS[first.ndim] if first.is_contiguous() else torch.contiguous_format
    turned = (
        a.contiguous(memory_format=other) if isinstance(a, Tensor) and a.ndim == first.ndim else a
        for a in args
    )
    values, *statistics = func(*turned, **kwargs)
    return (None if values is None else torch.empty_like(first).copy_(values), *statistics)
