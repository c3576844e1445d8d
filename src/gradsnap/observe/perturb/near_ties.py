"""Which values are so close, to a discontinuity or to each other, that fp32's rounding could put them either way.

A `width` is how far it can move a value, in units of its own size or its tensor's, whichever is larger.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gradsnap.observe.snapshot.pieces import wide_dtype

_SAMPLE = 4096
# Exact ties are taken for chance, and not for structure, when a tensor this large has this few.
_CHANCE_ELEMENTS, _CHANCE_TIES = 1000, 2


def _typical_size(values: Tensor) -> float:
    """The root mean square, unless masks' fill values or a few large probabilities would set that."""
    # An irrational stride falls in step with no dimension.
    count = values.numel()
    places = torch.arange(min(count, _SAMPLE), device=values.device)
    places = places if count <= _SAMPLE else (places.double() * 0.6180339887 % 1 * count).long()
    sizes = values.take(places).double().abs().nan_to_num(0.0, 0.0)
    sizes = sizes[sizes > 0].sort().values
    below_the_largest = sizes[sizes < sizes[-1:]]
    sizes = below_the_largest if len(below_the_largest) > 1 else sizes
    if not len(sizes):
        return 1.0
    low = sizes[min(len(sizes) - 1, 1 + len(sizes) // 10)]
    return min(float(sizes.square().mean().sqrt()), 30 * float(low))


def _reach(values: Tensor, width: float) -> Tensor:
    wide = values.to(wide_dtype(values))
    return wide.abs().clamp_(min=min(_typical_size(values), torch.finfo(wide.dtype).max)).mul_(width)


def near(values: Tensor, other: Tensor, width: float) -> Tensor:
    return (values - other).abs() < _reach(values, width)


def by_chance(ties: Tensor) -> Tensor:
    """Those of these exact ties that another run may not have. Zeros after a ReLU, or padding, tie in all."""
    return ties & (ties.sum() <= _CHANCE_TIES) & (ties.numel() >= _CHANCE_ELEMENTS)


def across(values: Tensor, jumps: Iterable[Tensor | float], width: float) -> Tensor:
    """`values`, with those that are within rounding of a discontinuity put on its other side."""
    usual, moved, signed = _reach(values, width), values, bool((values < 0).any())
    for jump in jumps:
        # Probabilities, variances and distances round in proportion, however small their floor or tolerance.
        is_floor = not signed and bool(torch.as_tensor(jump > 0).any())
        gap, reach = values - jump, values * width if is_floor else usual
        close = gap.abs() < reach
        if close.any():
            tied = gap == 0
            close = (close & ~tied) | by_chance(tied)
            moved = torch.where(close, jump + torch.where(gap > 0, -reach, reach), moved).to(values.dtype)
    return moved


def reversed_orders(values: Tensor, width: float, break_ties: bool) -> Iterator[Tensor]:
    """Two keys that sort as `values` do, but backwards within narrow bins. Close values share a bin in one.

    With `break_ties`, equal values come in opposite orders in the two.
    """
    scaled = (values.double() / _typical_size(values)).asinh_().div_(2 * width).clamp_(-1e12, 1e12)
    ramp = torch.linspace(0, 1e-3 * break_ties, values.numel(), dtype=torch.float64, device=values.device)
    for offset, direction in ((0.25, 1), (0.75, -1)):
        keys = (scaled + offset).floor_().mul_(2).sub_(scaled)
        yield keys.add_(ramp.view(values.shape), alpha=direction)
