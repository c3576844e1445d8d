"""Follow the copies of the weights that a script updates itself: moving averages, teachers and target networks."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsnap.frameworks.adapter import Held
from gradsnap.frameworks.dtensor import to_local
from gradsnap.observe.instruments.copies import Copy
from gradsnap.observe.snapshot.parameters import Bound, Parameters
from gradsnap.observe.snapshot.pieces import Snapshot


@dataclass
class _Followed:
    of: Bound
    held: Held
    tensor: weakref.ref[Tensor]  # the script's own
    has_moved: bool = False

    def was_replaced(self) -> bool:
        """Whether this was an average, which the script now keeps in other memory, as on another device."""
        tensor = self.tensor()
        return self.has_moved and (
            tensor is None or to_local(tensor).data_ptr() != self.held.values.data_ptr()
        )


class Averages:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._followed: list[_Followed] = []
        self._before: list[tuple[_Followed, Tensor]] = []  # with their values after the last update

    def follow(self, copies: list[Copy]) -> None:
        """Those that are not followed yet."""
        known = {each.held.values.data_ptr() for each in self._followed}
        for of, tensor in copies:
            if (values := to_local(tensor).detach()).data_ptr() not in known:
                self._followed.append(
                    _Followed(of, of.storage.weight()._replace(values=values), weakref.ref(tensor))
                )

    def follow_weights(self) -> None:
        """Once the golden's weights have replaced the model's own."""
        for each in self._followed:
            values = each.held.values
            if not torch.equal(weights := each.of.storage.weight().values.to(values), values):
                values.copy_(weights)

    def after_update(self, is_exact: Callable[[Bound], bool]) -> None:
        """Only fp32 copies of weights that are exact count, since any other's movement is mostly rounding."""
        self._before = [
            (each, each.held.values.to("cpu", copy=True))
            for each in self._followed
            if each.held.values.dtype == torch.float32 and is_exact(each.of)
        ]

    def changes(self, step: int) -> Snapshot:
        """How each weight's copies have moved since the last update, together.

        Empty until one of them has, for this rank may leave the average to another, or its copies may be no average.
        """
        changes: dict[int, tuple[Bound, Held]] = {}
        lost: set[int] = set()
        while self._before:
            each, before = self._before.pop()
            change = before.neg_().add_(each.held.values.cpu())
            if change.any():
                each.has_moved = True
            elif each.was_replaced():
                lost.add(id(each.of))
            if id(each.of) in changes:
                change += changes[id(each.of)][1].values
            changes[id(each.of)] = each.of, each.held._replace(values=change)
        some, snapshot = copy.copy(self._parameters), Snapshot()
        if any(each.has_moved for each in self._followed):
            kept = [pair for key, pair in changes.items() if key not in lost]
            some.bound = [bound for bound, _ in kept]
            some.add_held(snapshot, "average", step, [held for _, held in kept], 1.0)
        return snapshot
