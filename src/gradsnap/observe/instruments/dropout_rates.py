"""The dropout that a script asks for in each step, though it is turned off."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsnap.frameworks.walking import join, named_modules
from gradsnap.observe.compiling import runs_while_tracing
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.records import CALLED, CALLED_IN_EVAL, REPLAYED, StepRecord
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.observe.structure import random_attributes

_called: set[tuple[float, bool]] = set()  # rates, and whether in training mode
_replayed: set[float] = set()


def note_dropout_call(rate: float, training: bool) -> None:
    """Of one of torch's dropout functions, with a rate that is not zero."""
    if torch.compiler.is_compiling():
        # The compiler may hold it as a symbol, until dropout itself asks for its value.
        _note_replayed(torch.fx.experimental.symbolic_shapes.guard_scalar(float(rate)), training)
    elif torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        _note_replayed(rate, training)
    else:
        _called.add((float(rate), bool(training)))


@runs_while_tracing
def _note_replayed(rate: float, training: bool) -> None:
    if training:
        _replayed.add(float(rate))


@dataclass
class _Pass:
    rates: list[tuple[str, float]]  # by place
    trains: bool = True

    def note_backward(self, gradients: object) -> None:
        self.trains = True


class DropoutRates(Instrument):
    """Make it before the model's own rates are zeroed."""

    def __init__(self, model: nn.Module) -> None:
        self._passes: list[_Pass] = []
        # Without layers' numbers, which a pipeline stage may count afresh.
        self._rates = [
            (re.sub(r"\d+", "*", join(prefix, name)), module, float(rate))
            for prefix, module in named_modules(model)
            for name, rate in random_attributes(module).items()
        ]

    def before_forward(self, samples: SampleIndex) -> None:
        _called.clear()  # of any evaluation since the last pass
        rates = [(place, rate if module.training else 0.0) for place, module, rate in self._rates]
        self._passes.append(_Pass(rates))

    def after_forward(self) -> None:
        self._passes[-1].rates += [
            (CALLED if training else CALLED_IN_EVAL, rate) for rate, training in _called
        ]

    def await_backward(self, outputs: Iterable[Tensor]) -> None:
        """The last pass was in eval mode, with gradients on. It was a validation, unless `outputs` are trained on."""
        last = self._passes[-1]
        for output in outputs:
            if output.grad_fn is not None:
                last.trains = False
                output.grad_fn.register_prehook(last.note_backward)

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        passes, self._passes = self._passes, []
        record.validated |= not all(each.trains for each in passes)
        found = [pair for each in passes if each.trains for pair in each.rates]
        for place, rate in found + [(REPLAYED, rate) for rate in _replayed]:
            record.dropout_rates.setdefault(place, set()).add(rate)
