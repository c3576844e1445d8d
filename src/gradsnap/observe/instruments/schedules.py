"""The learning rates that a script's torch schedulers will give long after the last step that is watched."""

import contextlib
import gc
import warnings
from collections.abc import Iterable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

_STEPS = sorted({round(1.1**power) for power in range(170)})  # up to ten million
_MOST_ADVANCES = 10_000  # of a scheduler that cannot jump


class Schedules:
    def __init__(self) -> None:
        self._schedulers: list[LRScheduler] | None = None
        self._places: list[list[int]] = []  # how often each had advanced, at the last two steps

    def note_step(self, optimizers: Iterable[Optimizer]) -> None:
        """Once in each step, at its update."""
        if self._schedulers is None:
            self._schedulers = _outermost_schedulers(set(map(id, optimizers)))
        self._places = [*self._places[-1:], [scheduler.last_epoch for scheduler in self._schedulers]]

    def run_ahead(self, step: int) -> dict[int, float]:
        """The largest rate at some later steps. This moves the schedulers, so training must be over."""
        curves = []
        if len(self._places) == 2 and self._schedulers:
            for scheduler, before, now in zip(self._schedulers, *self._places, strict=True):
                curves.append(_curve(scheduler, step, now, now - before))
        known = (later for later in _STEPS if curves and all(later in curve for curve in curves))
        return {later: max(curve[later] for curve in curves) for later in known}


def _outermost_schedulers(optimizers: set[int]) -> list[LRScheduler]:
    living = [found for found in gc.get_objects() if issubclass(type(found), LRScheduler)]
    inner = {id(part) for scheduler in living for part in getattr(scheduler, "_schedulers", ())}
    return [
        scheduler
        for scheduler in living
        if id(scheduler) not in inner
        and id(getattr(scheduler, "optimizer", None)) in optimizers
        and hasattr(scheduler, "last_epoch")
        and not isinstance(scheduler, ReduceLROnPlateau)
    ]


def _curve(scheduler: LRScheduler, step: int, place: int, pace: int) -> dict[int, float]:
    """It was at `place` for `step`, and advances by `pace` in each."""
    curve: dict[int, float] = {}
    # The script's own function may refuse a step past the end of training.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        for later in (later for later in _STEPS if later > step + 1 and pace > 0):
            target = place + pace * (later - step)
            if type(scheduler) is LambdaLR:
                scheduler.last_epoch = target - 1
            elif target - place > _MOST_ADVANCES:
                break
            for _ in range(target - scheduler.last_epoch):
                scheduler.step()
            curve[later] = max(float(group["lr"]) for group in scheduler.optimizer.param_groups)
    return curve
