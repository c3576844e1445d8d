"""A reduction that an engine leaves to its user."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor

from gradsnap.frameworks.dtensor import to_local


def sum_gradients(parameters: Iterable[Tensor], group: dist.ProcessGroup, divisor: float = 1.0) -> None:
    """Every rank of `group` must hold the same shard of each parameter."""
    for parameter in parameters:
        if parameter.grad is not None and (local := to_local(parameter.grad)).numel():
            summed = local.contiguous()
            dist.all_reduce(summed, group=group)
            local.copy_(summed / divisor)
