"""What an optimizer is set to, and whether the weights in use follow the master copies that it steps."""

from numbers import Real
from typing import Any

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
        self._before: dict[
            str, list[float]
        ] = {}  # by parameter, the sums of its copies before its last update
        self._moved: set[str] = set()

    def before_update(self, record: StepRecord, bound: Bound, copies: list[Tensor]) -> None:
        if not copies:
            return
        name, wide = bound.golden_names[0], [values.double() for values in copies]
        sums = [float(total) for values in wide for total in (values.sum(), values.square().sum())]
        if name in self._moved and sums == self._before[name]:
            record.stale_weights.add(name)
        self._before[name] = sums

    def after_update(self, bound: Bound, copies: list[Tensor], before: Held) -> None:
        self._moved.discard(name := bound.golden_names[0])
        if copies and name in self._before:
            dtype = copies[0].dtype
            if (bound.storage.weight().values.to(dtype) != before.values.to(dtype)).sum() >= _FEWEST_MOVED:
                self._moved.add(name)
