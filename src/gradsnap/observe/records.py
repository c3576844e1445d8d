"""What one rank saw in a step, besides its tensors. All of it is small, and can be pickled."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradsnap.observe.trace import Trace

# Kernels may differ between a pass and its recomputation, and TF32 does not show in a dtype.
FINEST_ROUNDING = 2.0**-10

# Among the places of dropout rates: calls of torch's functions that give one, in training mode or not.
CALLED, CALLED_IN_EVAL = "()", "(eval)"
REPLAYED = "(replayed)"  # all that were compiled or captured so far, of which a step may use any or none
IN_THE_LOSS = "the loss"  # in the place of a module's name
# A sample's tokens without its padding, or for other data a few mixtures of its values.
Fingerprint = tuple[int, ...] | tuple[float, ...]
# By setting, and then by its value: the modules that have it.
Setup = dict[str, dict[str, list[str]]]


@dataclass(frozen=True)
class Observed:
    """Names of dtypes, such as bf16. An empty set says that nothing showed."""

    weights: frozenset[str] = frozenset()  # that the optimizer updates
    compute: frozenset[str] = frozenset()  # of the matrix products

    def __or__(self, other: "Observed") -> "Observed":
        return Observed(self.weights | other.weights, self.compute | other.compute)


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward pass."""

    size: int
    samples: tuple[int, ...] | None  # the golden's numbers for them, if they were recognised
    other_width: bool = False  # than the golden's batch has
    trimmed: bool = False  # to its longest sample, by our own step
    pack: int | None = None  # tells packs apart, where samples have been joined into a longer one
    has_filler: bool = False  # in a pack


class Contents(NamedTuple):
    """The values that a forward pass was given, in any order and shape. Both parts add up over micro-batches."""

    size: int
    checksum: complex  # two sums, since one would often match by chance


class Moments(NamedTuple):
    """Of one box of a starting weight or buffer."""

    box: tuple[tuple[int, ...], tuple[int, ...]]  # its offset and shape in the golden's tensor
    sums: tuple[float, ...]  # of its values to the powers 0 to 4, but for a few strays
    zeros: int


@dataclass
class StartRecord:
    """One rank's values, before any were replaced."""

    moments: dict[str, list[Moments]]  # by the golden's name of each weight
    # Each buffer's relative distance from the golden's, which is zero if it is only rounding.
    buffer_errors: dict[str, float] = field(default_factory=dict)
    # For each that is not the golden's, its own moments and the golden's.
    other_buffers: dict[str, tuple[Moments, Moments]] = field(default_factory=dict)
    ran_early: bool = False  # whether a module has already run, and may have changed its buffers


class ModuleSums(NamedTuple):
    """What one micro-batch adds to the sketch of each module's input and output."""

    tokens: tuple[int, ...]
    sums: dict[tuple[str, str, int], np.ndarray]  # by kind, module and side


class Recomputed(NamedTuple):
    gap: float  # the largest relative distance from what the forward pass saw
    where: str


@dataclass
class DropoutRecord:
    drew: bool = False  # whether the step used random numbers
    rounding: float = FINEST_ROUNDING  # the spacing of the coarsest dtype that it computed in
    recomputed: dict[str, Recomputed] = field(default_factory=dict)  # by module, the first to depart first
    gradients: dict[tuple[str, Any], np.ndarray] = field(default_factory=dict)  # sketches, by name and box
    data: str | None = None  # a digest of the model's first arguments
    mask: str | None = None  # of the first mask, where one could be seen

    @property
    def limit(self) -> float:
        """On a distance that only rounding makes. Another mask moves a tensor by the root of its rate, or more."""
        return 4 * self.rounding


class OwnDraw(NamedTuple):
    digest: int
    bits: float  # at least how many were random in it
    sample: int  # the golden's number for the first that it was for


@dataclass
class DrawsRecord:
    """A draw's signature is its module, its distribution with the shape of a row, and its parameters."""

    in_model: bool = False  # whether any came once the model had been called
    samples: list[int] = field(default_factory=list)  # the golden's, whose draws this rank was given
    dealt: set[str] = field(default_factory=set)  # the golden's keys of those
    unmatched: set[str] = field(default_factory=set)  # signatures of which the golden had none to give
    own: dict[str, list[OwnDraw]] = field(default_factory=dict)  # by signature, those that were replaced


class Mark(NamedTuple):
    """One box of a tensor."""

    box: tuple[tuple[int, ...], tuple[int, ...]]  # its offset and shape in the golden's tensor
    squares: float
    mixture: float  # the sum of its values, each weighted by its place in the golden's tensor
    fits: frozenset[str]  # which of bf16 and fp16 hold every value exactly


Marks = dict[str, list[Mark]]


@dataclass
class State:
    """What one rank holds between two steps. None and empty say that nothing of the kind was seen."""

    weights: Marks = field(default_factory=dict)  # the master copies, by the golden's names
    moments: Marks = field(default_factory=dict)  # by the optimizer's name for each, a slash and the weight's
    moments_hidden: bool = False  # the optimizer also has some that could not be placed
    buffers: Marks = field(default_factory=dict)
    fp8_scaling: Marks = field(default_factory=dict)
    untied: set[str] = field(default_factory=set)  # weights that are held in several parameters
    step_counts: set[float] = field(default_factory=set)  # the optimizer's
    settings: dict[str, set[str]] = field(default_factory=dict)  # of its groups, such as weight_decay
    learning_rates: set[float] = field(default_factory=set)  # for the next step
    schedule_place: int | None = None  # how often the schedule has advanced
    loss_scale: float | None = None
    next_batch: int | None = None  # which of the golden's batches comes next


@dataclass
class StepRecord:
    precision: Observed = Observed()
    asked_for: set[str] = field(default_factory=set)  # low precisions that a script chose, even if turned off
    casts_down: frozenset[str] = frozenset()  # those that were first lifted in training
    reduction: frozenset[str] = frozenset()  # the dtypes that it chose for summing gradients over ranks
    kernels: set[str] = field(default_factory=set)  # of attention
    loss_scale: float = 1.0
    # The forward and backward passes.
    backwards: int = 0
    followed_dry_run: bool = False  # passes before it were left out, since their gradients were zeroed
    # A script with no optimizer read its gradients, and zeroed them with no update.
    zeroed_unused: bool = False
    loss: float | None = 0.0  # the sum of what was back-propagated, if that is known
    token_weights: list[float] = field(default_factory=list)  # of one target in each backward pass
    targets: list[int] = field(default_factory=list)  # how many each of those had
    called_early: bool = False  # the model was called without gradients before it was trained
    validated: bool = False  # the model was called in eval mode, without gradients
    model_gave_loss: bool = False
    model_drew: bool = False  # random numbers
    loop_drew: bool = False  # what cannot be replayed, between a loader's batch and its backward pass
    had_dropout: bool = False
    dropout_rates: dict[str, set[float]] = field(default_factory=dict)  # asked for, by where they are set
    branches: dict[str, bool] = field(default_factory=dict)  # of the loss, and whether each acted
    dropout: DropoutRecord | None = None
    draws: DrawsRecord | None = None
    stale_scales: set[str] = field(default_factory=set)  # modules whose FP8 scales ignore their history
    met_ties: bool = False  # known only under a probe that flips them
    # The samples.
    micro_batches: list[MicroBatch] = field(default_factory=list)
    fingerprints: list[Fingerprint] = field(default_factory=list)
    contents: list[Contents] = field(default_factory=list)
    argument: str = ""  # the path of the model's argument that they were taken from
    interacting_module: str | None = None  # where one sample was seen to reach another
    # The modules.
    module_sums: list[ModuleSums] = field(default_factory=list)
    module_order: dict[str, None] = field(default_factory=dict)  # in which they first finished
    outside_modules: dict[str, bool] = field(default_factory=dict)  # by prefix, whether each has been called
    unplaced_modules: set[str] = field(default_factory=set)  # the classes of others that have been
    trace: Trace | None = None  # of a command whose plan asks for it
    setup: Setup = field(default_factory=dict)  # in a command's first step
    # The routers of a mixture of experts, by the golden's keys.
    # A reference's, by kind and name.
    routers: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)
    replayed: dict[str, set[int]] = field(default_factory=dict)  # the golden's rows of the tokens replayed
    replayed_in: set[str] = field(default_factory=set)  # the dtypes whose near-ties were replayed
    sways: dict[str, list[np.ndarray]] = field(default_factory=dict)  # how far a probe moved each token
    # The update.
    learning_rates: set[float] = field(default_factory=set)
    scheduler_steps: int = 0
    # After the last step, the rates of some later ones.
    schedule: dict[int, float] = field(default_factory=dict)
    unoptimized: set[str] = field(default_factory=set)  # the parameters here that no optimizer holds
    # By setting and value, the parameters that an optimizer stepped with it, as far as they can be named.
    settings: dict[str, dict[float, set[str]]] = field(default_factory=dict)
    # Parameters whose optimizer reduced their gradients.
    reduced_in_step: set[str] = field(default_factory=set)
    may_clip_unseen: bool = False  # in an optimizer that is not plainly torch's
    clipping_limits: set[float] = field(default_factory=set)
    stale_weights: set[str] = field(default_factory=set)  # whose copy in use has not followed its master
    clipping_acted: bool | None = None  # None where no clipping by norm was seen
    state: State | None = None  # after it, in a run that saves


def even_tokens(ranks: list[StepRecord]) -> bool:
    """Whether every target had the same weight in the loss."""
    passes = [
        each for rank in ranks for each in zip(rank.token_weights, rank.targets, strict=True) if each[0]
    ]
    weights, totals = [weight for weight, _ in passes], [weight * count for weight, count in passes]
    if not weights or max(weights) < 1.0001 * min(weights):
        return True
    # A slight difference may be rounding, unless it is just that of each pass taking its own mean.
    return max(weights) < 1.01 * min(weights) and max(totals) > 1.0001 * min(totals)


def rates_of(ranks: list[StepRecord]) -> list[float]:
    return sorted({rate for rank in ranks for rate in rank.learning_rates})
