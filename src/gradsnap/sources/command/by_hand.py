"""Follow a script that updates its weights with no torch optimizer.

Its gradients are complete when it first reads one, and it has stepped if its weights have moved by its next pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradsnap.frameworks.dtensor import to_local
from gradsnap.sources.command.engines.engine import Update
from gradsnap.sources.command.operator_mode import OperatorMode


class UnwatchedWeights:
    """Tells that a script does so, in a launch that did not expect it."""

    def __init__(self) -> None:
        self._module, self._backwards, self._sums = 0, 0, list[float]()

    def have_moved(self, module: nn.Module, backwards: int) -> bool:
        """Over a backward pass, since the last call of the first module. `backwards` counts those passes."""
        self._module = self._module or id(module)
        if id(module) != self._module or any(map(nn.parameter.is_lazy, module.parameters())):
            return False
        trained = (to_local(p) for p in module.parameters() if p.requires_grad)
        before, self._sums = self._sums, [float(values.sum(dtype=torch.float64)) for values in trained]
        earlier, self._backwards = self._backwards, backwards
        return backwards > earlier and len(before) == len(self._sums) and repr(before) != repr(self._sums)


class HandUpdates(OperatorMode):
    def __init__(self, on_read: Callable[[], None]) -> None:
        super().__init__()
        self.parameters: list[Tensor] = []
        self._on_read, self._gradients = on_read, set[int]()
        self._before: list[Tensor] = []

    def after_backward(self) -> None:
        self._before = [to_local(p).detach().clone() for p in self.parameters]
        self._gradients = {_memory(to_local(p.grad)) for p in self.parameters if p.grad is not None} - {0}

    def stop_waiting(self) -> None:
        self._gradients = set()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._gradients and self._reads_gradient(func, args):
            self.stop_waiting()
            self._on_read()
        return func(*args, **kwargs)

    def _reads_gradient(self, func: Any, args: Any) -> bool:
        """Reducing or scaling one in place is still a part of making it."""
        if not isinstance(func, torch._ops.OpOverload) or func.is_view or func.namespace != "aten":
            return False
        found = [_memory(value) in self._gradients for value in tree_leaves(args) if type(value) is Tensor]
        first_is_gradient = any(
            _memory(v) in self._gradients for v in tree_leaves(args[:1]) if type(v) is Tensor
        )
        return any(found) and not (func._schema.is_mutable and first_is_gradient)

    def end_step(self, watcher: Any) -> None:
        """If the weights have moved, show the watcher that as an optimizer's step."""
        self.stop_waiting()
        before, self._before = self._before, []
        weights = [to_local(p).data for p in self.parameters]
        if all(map(torch.equal, weights, before)):
            return
        after = [values.clone() for values in weights]
        torch._foreach_copy_(weights, before)
        watcher.before_step(Update(self.parameters, []))
        torch._foreach_copy_(weights, after)
        watcher.after_step()


def _memory(values: Tensor) -> int:
    return values.untyped_storage().data_ptr() if torch._C._has_storage(values) else 0
