"""What an engine's file tells the hooks. No such file imports its library."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from gradsnap.sources.command.conditions import Conditions


@dataclass
class Update:
    """One step of an optimizer or an engine, whose gradients are complete."""

    tensors: list[Tensor]
    groups: list[dict[str, Any]]  # for their settings
    loss_scale: float = 1.0  # that the gradients still carry
    may_clip: bool = True  # by itself, unseen
    # An engine fills these in, once it has stepped:
    norm: Tensor | float | None = None
    most: float | None = None  # that it clips the norm to
    next_loss_scale: float = 1.0


class Hooks(Protocol):
    conditions: Conditions

    def add_engine(self, engine: nn.Module, trained: list[Tensor]) -> None:
        """`trained` are the model's own parameters. The optimizer inside holds flat copies, and is not watched."""

    def engine_tensors(self) -> list[Tensor]: ...

    def engine_step(self, update: Update) -> AbstractContextManager[None]: ...

    def step_scheduler(self, step: Callable[..., None], *args: Any, **kwargs: Any) -> None: ...
