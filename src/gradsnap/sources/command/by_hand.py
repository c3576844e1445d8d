"""Follow a script that updates its weights with no torch optimizer.

Its gradients are complete when it first reads one, and it has stepped if its weights have moved by its next pass.
"""

import gc
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.dtensor import to_local
from gradsnap.sources.command.channel import BY_HAND_MARK
from gradsnap.sources.command.engines.engine import Update
from gradsnap.sources.command.living import outermost_modules
from gradsnap.sources.command.operator_mode import OperatorMode

_STEPS_TO_LOOK = 6  # a GAN's generator may step only once in five


class UnwatchedWeights:
    """Tells which of `trainable_modules` a script updates so, in a launch that did not expect it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._steps = folder, 0
        self._modules: list[weakref.ref[nn.Module]] = []
        self._sums: list[str | None] = []

    def before_backward(self) -> None:
        """Leaves a mark for each that has moved since the last pass, and ends the launch after a few steps."""
        self._modules = self._modules or [weakref.ref(module) for module in trainable_modules()]
        before, self._sums = self._sums, [_sums_of(module()) for module in self._modules]
        moved = [at for at, sums in enumerate(before) if self._sums[at] not in (None, sums)]
        for number in moved:
            (self._folder / f"{BY_HAND_MARK}{number}").touch()
        self._steps += bool(moved)
        if self._steps == _STEPS_TO_LOOK:
            raise CouldNotRun("The script updates its weights with no torch optimizer.")


def trainable_modules() -> list[nn.Module]:
    """In an order that every launch of a script shares."""
    gc.collect()
    return [module for module in outermost_modules() if trainable_parameters(module)]


def trainable_parameters(module: nn.Module) -> list[Tensor]:
    return [p for p in module.parameters() if p.requires_grad and not (p.is_meta or nn.parameter.is_lazy(p))]


def _sums_of(module: nn.Module | None) -> str | None:
    if module is None:
        return None
    return repr([float(to_local(p).sum(dtype=torch.float64)) for p in trainable_parameters(module)])


class HandUpdates(OperatorMode):
    """Treats each module as if it had an optimizer of its own."""

    def __init__(self, on_read: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self._on_read = on_read
        self._groups: list[list[Tensor]] = []  # each module's parameters
        self._unread: dict[int, list[Tensor]] = {}  # the group of each gradient, by its memory
        self._before: list[list[Tensor]] = []

    def choose(self, numbers: tuple[int, ...]) -> list[Tensor]:
        """Follow the parameters of these among `trainable_modules`."""
        modules = [module for number, module in enumerate(trainable_modules()) if number in numbers]
        if len(modules) < len(numbers):
            raise CouldNotRun(
                "The script updates its weights with no torch optimizer, and makes some only after it has begun to "
                "call its model. Make them all first."
            )
        self._groups = list(map(trainable_parameters, modules))
        return [parameter for group in self._groups for parameter in group]

    def after_backward(self) -> None:
        self._before = [[to_local(p).detach().clone() for p in group] for group in self._groups]
        self._unread = {
            _memory(to_local(p.grad)): group for group in self._groups for p in group if p.grad is not None
        }
        self._unread.pop(0, None)

    def stop_waiting(self) -> None:
        self._unread = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for memory in _read_by(func, args) if self._unread else ():
            if group := self._unread.get(memory):
                self._unread = {other: held for other, held in self._unread.items() if held is not group}
                unread, self._unread = self._unread, {}  # for we read them too
                self._on_read(group)
                self._unread = unread
        return func(*args, **kwargs)

    def end_step(self, watcher: Any) -> None:
        """If weights have moved, show the watcher that as an optimizer's step."""
        self.stop_waiting()
        parameters, before = list[Tensor](), list[Tensor]()
        for group, earlier in zip(self._groups, self._before, strict=False):
            if not all(torch.equal(to_local(p), values) for p, values in zip(group, earlier, strict=True)):
                parameters += group
                before += earlier
        self._before = []
        if not parameters:
            return
        weights = [to_local(p).data for p in parameters]
        after = [values.clone() for values in weights]
        torch._foreach_copy_(weights, before)
        watcher.before_step(Update(parameters, []))
        torch._foreach_copy_(weights, after)
        watcher.after_step()


def _read_by(func: Any, args: Any) -> list[int]:
    """The memory of an operator's inputs. Reducing or scaling a gradient in place is still a part of making it."""
    if not isinstance(func, torch._ops.OpOverload) or func.is_view or func.namespace != "aten":
        return []
    read = args[1:] if func._schema.is_mutable else args
    return [_memory(value) for value in tree_leaves(read) if type(value) is Tensor]


def _memory(values: Tensor) -> int:
    return values.untyped_storage().data_ptr() if torch._C._has_storage(values) else 0
