"""What a script back-propagates, and how its loss weighs each target."""

import functools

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
        if entropies:
            found.token_weights.append(0.0)
            found.targets.append(0)
        for node in entropies:
            node.register_hook(functools.partial(_note_targets, found, len(found.targets) - 1))

    def forget(self) -> None:
        """The gradients have been zeroed, so the losses so far may have left none."""
        if self._found.backwards:
            self._found.loss = None

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        found, self._found = self._found, StepRecord()
        record.loss = None if record.loss is None or found.loss is None else record.loss + found.loss
        record.backwards += found.backwards
        record.token_weights += found.token_weights
        record.targets += found.targets

    @property
    def has_pending(self) -> bool:
        return bool(self._found.backwards)


def _note_targets(found: StepRecord, at: int, gradients: tuple[Tensor | None, ...], _: object) -> None:
    """A cross-entropy's gradient at a target is that target's weight. Of several, the heaviest counts."""
    if gradients[0] is None:  # only its own gradient was used, as in a second-order step
        return
    with _disable_current_modes():  # or a probe would take this minimum for a discontinuity of the model's
        gradient = to_local(gradients[0])
        found.token_weights[at] = max(found.token_weights[at], -float(gradient.min()))
        found.targets[at] += int(gradient.count_nonzero())
