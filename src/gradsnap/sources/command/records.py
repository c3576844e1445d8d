"""What a watched rank tells the supervisor."""

import io
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsnap.diagnosis.resuming import State
from gradsnap.diagnosis.samples import Fingerprint
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.instruments.dropout import DropoutRecord
from gradsnap.observe.measure.ranks import RankSums
from gradsnap.sources.command.samples import Call


def no_sums() -> RankSums:
    return RankSums({}, {}, set())


@dataclass
class Start:
    weights: RankSums  # before anything replaced them
    device: str
    environment: dict[str, str]
    model: Manifest | None  # the truth's parameters and buffers
    state: State | None = None  # that a resuming command has loaded


@dataclass
class Passes:
    """Forward and backward passes, as they go by."""

    loss: float | None = 0.0  # the sum of what was back-propagated, if that is known
    rows: list[Fingerprint] = field(default_factory=list)
    argument: str = ""  # the path of the one that the rows were read from
    calls: list[Call] = field(default_factory=list)  # kept for the truth only
    token_weights: list[float] = field(default_factory=list)  # of one target in each cross-entropy
    forwards: int = 0  # that were given rows
    backwards: int = 0
    model_gave_loss: bool = False
    model_drew: bool = False  # random numbers. Known for the truth only

    def __getstate__(self) -> dict[str, Any]:
        """Megatron replaces the function that a pickled tensor names, and the supervisor would have to import it."""
        torch.save(self.calls, saved := io.BytesIO())
        return vars(self) | {"calls": saved.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, calls=torch.load(io.BytesIO(state["calls"])))

    def extend(self, later: "Passes") -> None:
        self.loss = None if self.loss is None or later.loss is None else self.loss + later.loss
        self.rows += later.rows
        self.argument = self.argument or later.argument
        self.calls += later.calls
        self.token_weights += later.token_weights
        self.forwards += later.forwards
        self.backwards += later.backwards
        self.model_gave_loss |= later.model_gave_loss
        self.model_drew |= later.model_drew


@dataclass
class Step:
    backward: RankSums = field(default_factory=no_sums)
    update: RankSums = field(default_factory=no_sums)
    passes: Passes = field(default_factory=Passes)
    learning_rates: set[float] = field(default_factory=set)
    scheduler_steps: int = 0
    clipping_acted: bool | None = None  # None where the script does not clip by norm
    dtype: str = "fp32"  # that it ran in
    asked_for: set[str] = field(default_factory=set)  # the noises of the low precisions that the script chose
    had_dropout: bool = False
    has_kinks: bool = False  # known only under a probe that flips them
    loss_scale: float = 1.0
    state: State | None = None  # after it, in a command that saves
    dropout: DropoutRecord | None = None


def even_tokens(ranks: list[Step]) -> bool:
    weights = [weight for step in ranks for weight in step.passes.token_weights if weight]
    return not weights or max(weights) < 1.01 * min(weights)


def mean_loss(ranks: list[Step]) -> float | None:
    """The loss whose gradient is the average of the ranks'."""
    losses = [step.passes.loss for step in ranks if step.passes.backwards]
    known = [loss for loss in losses if loss is not None]
    return sum(known) / len(known) if len(known) == len(ranks) else None


def learning_rates(ranks: list[Step]) -> list[float]:
    return sorted({rate for step in ranks for rate in step.learning_rates})
