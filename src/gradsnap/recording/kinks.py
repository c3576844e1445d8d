"""The probe for operations whose gradient jumps."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# In units of the input's typical size: as far as fp32 rounding can move a pre-activation.
_KINK_WIDTH = 4e-6


class FlippedKinks(TorchDispatchMode):
    """Opens each ReLU that is within rounding of shut, and shuts each that is barely open.

    An honest fp32 run may land on either side, and the gradient jumps there.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        if func.overloadpacket not in (aten.relu, aten.relu_):
            return func(*args, **(kwargs or {}))
        values = args[0]
        near = values.abs() < _KINK_WIDTH * values.square().mean().sqrt()
        result = torch.where(near, -values, values).relu_()
        return values.copy_(result) if func.overloadpacket is aten.relu_ else result
