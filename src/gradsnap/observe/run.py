"""What a source gives back for a plan: each step's measurements, and each rank's records."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import BACKWARD_KINDS
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.observe.measure.full import counted_pieces
from gradsnap.observe.measure.ranks import Elementwise, Measurement
from gradsnap.observe.measure.sketched import measure_against
from gradsnap.observe.plan import Plan
from gradsnap.observe.records import Observed, StartRecord, State, StepRecord
from gradsnap.observe.snapshot.pieces import Snapshot, assemble


class Phase(NamedTuple):
    """A step's backward pass, or its update."""

    step: int
    kinds: tuple[str, ...]  # of the results that it has: BACKWARD_KINDS or OPTIMIZER_KINDS
    measurement: Measurement  # all ranks' results together, against the golden's
    ranks: list[StepRecord]
    snapshot: Snapshot | None = None  # this rank's results, if they are here. Good until the next phase


@dataclass
class RunFacts:
    # Numbers that a wrong factor might equal, by what they are: {"the data-parallel size": 2}.
    numbers: dict[str, float] = field(default_factory=dict)
    own_loop: bool = False
    ranks: int = 0  # if known
    learning_rates: set[float] = field(default_factory=set)  # that the failing step was seen to use
    resumed_at: int | None = None  # the first step after a checkpoint was loaded


@dataclass
class Run:
    """Every rank of a run that judges itself has the same one, but for its snapshots."""

    golden: str  # as the user named it
    phases: Iterable[Phase]  # which may run as they are taken
    device: str | None
    dtype: str | None = None  # that the user gave
    precision: Observed | None = None  # if the run chose its own
    facts: RunFacts = field(default_factory=RunFacts)
    weights: Measurement | None = None  # that it started from
    # Each rank's, if the golden's values then replaced them.
    starts: list[StartRecord] = field(default_factory=list)
    saved: list[State] = field(default_factory=list)  # each rank's, in the checkpoint that the next run loads
    loaded: list[State] = field(default_factory=list)
    problem: CouldNotRun | None = None  # why it ended before the plan's last step
    notes: list[str] = field(default_factory=list)
    failure_notes: list[str] = field(default_factory=list)  # shown only if it fails
    unexercised: list[str] = field(default_factory=list)


class Source(Protocol):
    """Whatever trains: a user's command, or our own step."""

    def run(self, plan: Plan) -> AbstractContextManager[Run]: ...


def measured(
    snapshot: Snapshot,
    reader: Reader,
    step: int = 1,
    kinds: tuple[str, ...] = BACKWARD_KINDS,
    ranks: Sequence[StepRecord] = (),
    elementwise: Elementwise = None,
) -> Phase:
    """The phase whose results the ranks of this process group hold. Collective."""
    return Phase(step, kinds, measure_against(snapshot, reader, elementwise), list(ranks), snapshot)


def whole_results(phase: Phase, manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
    """Joined from the pieces that were judged, on rank 0. Collective."""
    assert phase.snapshot is not None
    for key in manifest.keys(*phase.kinds, step=phase.step):
        if (stats := phase.measurement.stats.get(key)) is not None:
            whole = assemble(counted_pieces(phase.snapshot, key, stats))
            if whole is not None:
                yield key, whole.to("cpu", copy=True)
