"""What a watched rank tells the supervisor."""

import io
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradsnap.golden.manifest import Manifest
from gradsnap.observe.calls import Call
from gradsnap.observe.measure.ranks import RankSums
from gradsnap.observe.records import StartRecord, State, StepRecord
from gradsnap.sources.command.feeding.intake import Taken
from gradsnap.sources.command.footprint import Footprint
from gradsnap.sources.command.placing.inventory import Inventory


def no_sums() -> RankSums:
    return RankSums({}, {}, set())


@dataclass
class Start:
    weights: RankSums  # before anything replaced them
    record: StartRecord
    device: str
    environment: dict[str, str]
    model: Manifest | None  # the reference's parameters and buffers
    state: State | None = None  # that a resuming command has loaded
    inventory: Inventory | None = None


@dataclass
class Step:
    record: StepRecord
    backward: RankSums = field(default_factory=no_sums)
    update: RankSums = field(default_factory=no_sums)
    taken: Taken = field(default_factory=Taken)
    calls: list[Call] = field(default_factory=list)  # the reference's
    norms: dict[str, float] = field(default_factory=dict)  # the reference's, of gradients that were replaced
    footprint: Footprint | None = None  # in the first steps
    drawn: list[tuple[str, torch.Tensor]] = field(default_factory=list)  # with their signatures, if recorded

    def __getstate__(self) -> dict[str, Any]:
        """Megatron replaces the function that a pickled tensor names, and the supervisor would have to import it."""
        torch.save((self.calls, self.drawn, self.taken.batches), saved := io.BytesIO())
        return vars(self) | {"calls": saved.getvalue(), "drawn": [], "taken": replace(self.taken, batches={})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.calls, self.drawn, self.taken.batches = torch.load(io.BytesIO(state["calls"]))
