"""The dropout that a script asks for in each step, though it is turned off."""

import re

from torch import nn

from gradsnap.frameworks.walking import join, named_modules
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.records import CALLED, CALLED_IN_EVAL, StepRecord
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.observe.structure import random_attributes


class DropoutRates(Instrument):
    """Make it before the model's own rates are zeroed."""

    def __init__(self, model: nn.Module, called: set[tuple[float, bool]]) -> None:
        """`called` is filled with the rate and the mode of each call of torch's dropout functions."""
        self._called, self._found = called, dict[str, set[float]]()
        # Without layers' numbers, which a pipeline stage may count afresh.
        self._rates = [
            (re.sub(r"\d+", "*", join(prefix, name)), module, float(rate))
            for prefix, module in named_modules(model)
            for name, rate in random_attributes(module).items()
        ]

    def before_forward(self, samples: SampleIndex) -> None:
        self._called.clear()  # of any evaluation since the last pass
        for place, module, rate in self._rates:
            self._found.setdefault(place, set()).add(rate if module.training else 0.0)

    def after_forward(self) -> None:
        for rate, training in self._called:
            self._found.setdefault(CALLED if training else CALLED_IN_EVAL, set()).add(rate)

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        found, self._found = self._found, {}
        for place, rates in found.items():
            record.dropout_rates.setdefault(place, set()).update(rates)
