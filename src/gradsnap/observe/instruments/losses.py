"""What a script back-propagates, and how its loss weighs each target."""

from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from gradsnap.frameworks.dtensor import to_local
from gradsnap.observe.instruments.autograd_graph import graph_nodes
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.records import StepRecord
from gradsnap.observe.snapshot.pieces import Snapshot


class Losses(Instrument):
    def __init__(self) -> None:
        self._found = StepRecord()
        self.scale: float | None = 1.0  # that the next loss has been multiplied by, if that is known

    def before_backward(self, loss: Tensor | None) -> None:
        found = self._found
        found.backwards += 1
        if self.scale is None or type(loss) is not Tensor or loss.numel() != 1 or found.loss is None:
            found.loss = None
            return
        found.loss += float(loss) / self.scale
        entropies = [node for node in graph_nodes(loss) if node.name().startswith("NllLoss")]
        if len(entropies) == 1:  # its gradient at a target is that target's weight
            entropies[0].register_hook(lambda inputs, _: found.token_weights.append(_token_weight(inputs[0])))

    def forget(self) -> None:
        """The gradients have been zeroed, so the losses so far may have left none."""
        if self._found.backwards:
            self._found.loss = None

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        found, self._found = self._found, StepRecord()
        record.loss = None if record.loss is None or found.loss is None else record.loss + found.loss
        record.backwards += found.backwards
        record.token_weights += found.token_weights

    @property
    def has_pending(self) -> bool:
        return bool(self._found.backwards)


def _token_weight(gradient: Tensor) -> float:
    with _disable_current_modes():  # or a probe would take this minimum for a discontinuity of the model's
        return -float(to_local(gradient).min())
