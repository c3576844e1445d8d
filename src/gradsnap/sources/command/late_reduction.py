"""Optimizers that reduce the gradients over ranks inside `step()`, so that ranks rightly disagree before it."""

import math
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils._pytree import tree_leaves

from gradsnap.golden.manifest import Manifest
from gradsnap.observe.snapshot.pieces import Piece
from gradsnap.sources.command.operator_mode import OperatorMode


class ReducedElements(OperatorMode):
    """Counts those that go into all-reduces and reduce-scatters."""

    count = 0

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "c10d" in func.namespace and "reduce" in func.__name__:
            self.count += max(
                sum(v.numel() for v in tree_leaves(arg) if isinstance(v, Tensor)) for arg in args
            )
        return func(*args, **kwargs)


def reduce_early(gradients: dict[str, list[Piece]], manifest: Manifest) -> None:
    """Give each piece the ranks' mean, and let it stand for their sum if that is nearer to the golden's. Collective."""
    world = distributed.get_world_size()
    for piece in (piece for pieces in gradients.values() for piece in pieces):
        distributed.all_reduce(
            total := piece.values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        )
        piece.values.copy_(total / world)
    known = [key for key in gradients if key in manifest.tensors]
    own = math.hypot(*(float(piece.unscaled().norm()) for key in known for piece in gradients[key]))
    if own * math.sqrt(world) < math.hypot(*(manifest.tensors[key].norm or 0.0 for key in known)):
        for pieces in gradients.values():
            pieces[:] = [Piece(piece.values, piece.offset, piece.divisor / world) for piece in pieces]


def spread_over_ranks(gradients: dict[str, list[Piece]]) -> None:
    """Leave their mean as it is, and no rank with it, so that the updates show whether the optimizer takes it.

    Of two ranks, one has twice each element and the other none of it, which is exact in any dtype.
    """
    rank, world = distributed.get_rank(), distributed.get_world_size()
    if rank < world - world % 2:
        for values in (piece.values for pieces in gradients.values() for piece in pieces):
            places = torch.arange(values.numel(), device=values.device).view(values.shape)
            values.mul_((places + rank) % 2 * 2)
