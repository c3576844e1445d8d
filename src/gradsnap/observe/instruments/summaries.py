"""Reduce a tensor to a few sums, which need no knowledge of how its samples and shards are dealt out."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.nn import functional

from gradsnap.observe.instruments.projection import project
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.pieces import wide_dtype
from gradsnap.observe.trace import ALL, PROJECTIONS, UNPADDED

_SLAB_ELEMENTS = 2**20  # so that widening a large tensor costs little memory
_MASKED = -1e30  # attention's masks add the lowest number, or minus infinity, and kernels differ in which
# Its elements, its width and its sums, which stay on the device until the step ends.
Pending = tuple[int, int, Tensor]


def real_tokens(samples: SampleIndex) -> Tensor | None:
    """A mask of samples × tokens, if some of them are known to be padding."""
    if len(samples.shape) != 2 or samples.tokens is None:
        return None
    masks = (v for path, v in samples.call.items() if path.endswith("attention_mask"))
    mask = next((mask for mask in masks if mask.shape == samples.shape), None)
    real = (samples.tokens >= 0).view(samples.shape) if mask is None else mask.cpu() != 0
    return real if real.any(1).all() and not real.all() else None


def summarize(tensor: Tensor, real: Tensor | None) -> dict[int, Pending]:
    """Of all its elements, and of those that are not padding. Empty if its values cannot be read."""
    values = _local_values(tensor)
    if values is None:
        return {}
    with torch._C._DisableTorchDispatch(), torch.no_grad():  # or a probe would round these sums
        width = values.shape[-1] if values.ndim > 1 else 1
        rows = values.detach().reshape(-1, width)
        slabs = rows.split(max(1, _SLAB_ELEMENTS // width))
        by_row = torch.cat([_row_sums(slab) for slab in slabs])
        found = dict.fromkeys((ALL, UNPADDED), (rows.numel(), width, by_row.sum(0)))
        if real is not None and not isinstance(tensor, nn.Parameter):
            if (kept := _real_rows(values.shape, real)) is not None:
                found[UNPADDED] = int(kept.sum()) * width, width, by_row[kept.to(rows.device)].sum(0)
            elif values.shape == real.shape:
                each = _row_sums(values.detach()[real.to(rows.device)][:, None])
                found[UNPADDED] = len(each), 1, each.sum(0)
        return found


def _local_values(tensor: Any) -> Tensor | None:
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    if type(tensor) not in (Tensor, nn.Parameter) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return None
    if not tensor.numel() or not tensor.untyped_storage().size():  # as a sharded weight's is between its uses
        return None
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def _row_sums(rows: Tensor) -> Tensor:
    """In fp32, whose roundings average out once the rows are added up in fp64."""
    wide = functional.threshold(rows.to(wide_dtype(rows)), _MASKED, 0.0)
    moments = torch.stack([wide.sum(1), wide.abs().sum(1), wide.square().sum(1)], 1)
    return torch.cat([moments, project(wide, PROJECTIONS.stop - PROJECTIONS.start).abs()], 1).double()


def _real_rows(shape: torch.Size, real: Tensor) -> Tensor | None:
    """Which rows of a tensor of this shape belong to real tokens, if its axes can be told."""
    (samples, length), leading = real.shape, shape[:-1] if len(shape) > 1 else shape
    if len(leading) == 3 and (leading[0], leading[2]) == (samples, length) and leading[1] != length:
        return real[:, None].expand(leading).flatten()  # the heads come between
    # A loss may leave out the last token's logits.
    for mask in (real, real.T, real.flatten(), real[:, 1:], real[:, 1:].flatten()):
        if leading[: mask.ndim] == mask.shape:
            return mask.flatten().repeat_interleave(math.prod(leading[mask.ndim :]))
    return None
