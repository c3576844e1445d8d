"""Turn one rank's training into snapshots and step records. Every source calls this, and in the same order."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from gradsnap.frameworks.adapter import Held
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.records import StepRecord
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.observe.snapshot.pieces import Snapshot


class Monitor:
    """Never collective, except to finish a DTensor's pending sum.

    A step is `begin_step`, then `forward` and `backward` for each micro-batch, then `gradients` and `findings`,
    and then `before_update` and `update` for each optimizer. What it saw besides tensors is then in `record`.
    """

    def __init__(self, instruments: Iterable[Instrument], step: int = 1) -> None:
        self.instruments = list(instruments)
        self.begin_step(step)

    def begin_step(self, step: int) -> None:
        self.step, self.record = step, StepRecord()
        for instrument in self.instruments:
            instrument.begin_step(step)

    def weights(self, parameters: Parameters) -> Snapshot:
        snapshot = Snapshot()
        parameters.add(snapshot, "weight", 1, [bound.storage.weight() for bound in parameters.bound], 1.0)
        return snapshot

    @contextlib.contextmanager
    def forward(self, samples: SampleIndex) -> Iterator[None]:
        for instrument in self.instruments:
            instrument.before_forward(samples)
        try:
            yield
        finally:
            for instrument in self.instruments:
                instrument.after_forward()

    def backward(self, loss: Tensor | None) -> None:
        for instrument in self.instruments:
            instrument.before_backward(loss)

    def gradients(
        self, parameters: Parameters, snapshot: Snapshot, loss_scale: float = 1.0, writable: bool = False
    ) -> None:
        """Add them to `snapshot`. If `writable`, what is written to its pieces reaches the optimizer."""
        found = []
        for storage in (bound.storage for bound in parameters.bound):
            gradient = storage.gradient_tensor()
            settled = None if gradient is None else storage.settle(gradient)
            if writable and settled is not gradient and storage.parameter.grad is gradient:
                storage.parameter.grad = settled
            found.append((storage, settled))
        held = (None if gradient is None else storage.locate(gradient) for storage, gradient in found)
        parameters.add(snapshot, "grad", self.step, held, loss_scale)

    def findings(self, snapshot: Snapshot, loss_scale: float = 1.0) -> None:
        """Add what the instruments found to `snapshot` and to the record."""
        for instrument in self.instruments:
            instrument.add_findings(self.record, snapshot, loss_scale)

    def before_update(self, parameters: Parameters, groups: Iterable[dict[str, Any]] = ()) -> list[Held]:
        """`groups` are the optimizer's. Returns a copy of the weights, for `update`."""
        self.record.learning_rates |= learning_rates(groups)
        weights = (bound.storage.weight() for bound in parameters.bound)
        return [held._replace(values=held.values.clone()) for held in weights]

    def update(self, parameters: Parameters, before: list[Held]) -> Snapshot:
        """How the weights have moved. `before` is turned into that, in place."""
        for bound, copy in zip(parameters.bound, before, strict=True):
            copy.values.neg_().add_(bound.storage.weight().values)
        snapshot = Snapshot()
        parameters.add(snapshot, "update", self.step, before, 1.0)
        return snapshot


def learning_rates(groups: Iterable[dict[str, Any]]) -> set[float]:
    return {float(group["lr"]) for group in groups if group.get("lr") is not None}
