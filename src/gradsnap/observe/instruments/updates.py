"""What an optimizer is set to, and whether the weights in use follow the master copies that it steps."""

import itertools
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradsnap.frameworks.adapter import Held
from gradsnap.observe.records import StepRecord
from gradsnap.observe.snapshot.parameters import Bound

_SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum", "dampening", "nesterov", "amsgrad", "maximize")
_FEWEST_MOVED = 16  # elements whose rounding has changed. Stochastic rounding might leave fewer as they were


def note_settings(record: StepRecord, group: dict[str, Any], names: set[str]) -> None:
    """`names` are the golden's for the parameters in an optimizer's `group`."""
    for setting in _SETTINGS:
        given = group.get(setting)
        values = (
            {f"beta{n}": v for n, v in enumerate(given, 1)}
            if setting == "betas" and given
            else {setting: given}
        )
        for name, value in values.items():
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
                record.settings.setdefault(name, {}).setdefault(float(value), set()).update(names)


class WeightsInUse:
    """A master copy that moves by more than a rounding must have changed the copies in use by the next update."""

    def __init__(self) -> None:
        # By parameter, and left on its device, so that a step waits for that only once:
        self._sums: dict[str, Tensor] = {}  # of its copies before its last update
        self._moved: dict[str, Tensor] = {}  # whether that update must have changed them

    def before_update(self, record: StepRecord, copies: dict[str, list[Tensor]]) -> None:
        """`copies` are those in use of each parameter that is about to be stepped."""
        stale = {}
        for name in filter(copies.get, copies):
            wide = [values.double() for values in copies[name]]
            sums = torch.stack([total for values in wide for total in (values.sum(), values.square().sum())])
            if name in self._moved and sums.shape == self._sums[name].shape:
                stale[name] = (sums == self._sums[name]).all() & self._moved[name].to(sums.device)
            self._sums[name] = sums
        if stale:
            found = torch.stack([flag.to(sums.device) for flag in stale.values()]).tolist()
            record.stale_weights.update(itertools.compress(stale, found))

    def after_update(self, bound: Bound, copies: list[Tensor], before: Held) -> None:
        self._moved.pop(name := bound.golden_names[0], None)
        if copies and name in self._sums:
            dtype = copies[0].dtype
            changed = bound.storage.weight().values.to(dtype) != before.values.to(dtype)
            self._moved[name] = changed.sum() >= _FEWEST_MOVED
