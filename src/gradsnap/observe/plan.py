"""What one run is asked to do. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradsnap.golden.manifest import TensorEntry


@dataclass(frozen=True)
class Probe:
    """A way to disturb the reference's arithmetic as correct hardware might."""

    noise: str  # what it measures
    dtype: str  # that it emulates
    seed: int
    fused_attention: bool = False
    random_rounding: bool = False
    jitter: float = 0.0  # the relative noise put on fp32 weights
    flip_ties: bool = False  # take the other side of a discontinuity, such as ReLU's, where it is that close
    tie_roundoff: float = 0.0  # of a lower precision, whose near-ties are flipped too
    first_flipped_step: int = 1
    truncate_attention: bool = False
    # Routers `follow` the golden's choices, are `free`, or `flip` those that tie within their window.
    routing: str = "follow"
    routing_windows: dict[str, float] = field(default_factory=dict)


class Dealt(NamedTuple):
    """What a rank is given in the place of one batch of its own."""

    source: int  # the golden's loader, or at the model, its step
    samples: list[int]  # of that source
    numbers: dict[str, float]  # the batch's scalars, by their paths
    is_sharded: bool = False  # by the collator, into a list


@dataclass
class Feed:
    """Which of the golden's samples, and so which of its draws, each rank gets."""

    at: str  # the `loader`, the `model`, or only the `draws`
    batches: list[dict[tuple[int, int], Dealt]]  # for each rank, by the place of its own batch
    samples: list[dict[int, list[int]]]  # for each rank and step, in the order in which it takes them
    left_behind: list[str] = field(default_factory=list)  # scalars that vary, and cannot follow the samples
    order: int | None = None  # which guess `samples` is, if it is one


@dataclass(frozen=True)
class Plan:
    """A reference, a probe, a verification, a resumed half and a run with dropout are all plans."""

    steps: int
    golden: str | None = None  # the folder to compare with. Without one, this run is the reference
    probe: Probe | None = None
    elementwise: tuple[float, float] | None = None  # rtol and atol, if elements are compared one by one
    dropout: bool = False  # it stays on, and the step is judged by itself
    saves: bool = False  # a checkpoint, for a run that `resumes`
    resumes: bool = False
    # The rest is for a command, whose script chooses these things unless it is told otherwise.
    full_precision: bool = False  # turn autocast, FSDP's casts and TF32 off
    lifts: bool = False  # also answer its requests for 16-bit tensors with fp32
    # Whether that goes on in training, if it has made none before: `always`, `if_low` or `never`. It is low if it
    # asks for autocast or a policy. Otherwise a cast that the reference lacks is a bug, which lifting would hide.
    lifts_in_training: str = "always"
    feed: Feed | None = None
    draws: bool = False  # record its random draws, or with a `feed`, replace them
    by_hand: tuple[int, ...] = ()  # the modules, by number, that it updates with no torch optimizer
    splits_graphs: bool = False  # at its model's call, which is in a compiled function
    # Parameters whose gradients its optimizer itself averages over ranks.
    unreduced: frozenset[str] = frozenset()
    redraws: bool = False  # give its model other random numbers
    reseeds: bool = False  # give it other random numbers from its start. Only that start is looked at
    tries_interaction: bool = False  # after the last step, see whether one sample reaches another
    traces: bool = False  # its operators, in the first steps, and without torch.compile
    shares_cores: bool = False  # with other launches
    sketch: bool = False  # the reference's large tensors
    seeded: dict[str, TensorEntry] = field(default_factory=dict)  # weights to give a sketched reference
    mapping: str | None = None
    surveys: bool = False  # list the parameters, and leave out those that do not fit the golden
    # For each rank, the calls that make the mapping which a survey led to.
    found_mapping: list[list[tuple[str, str, dict[str, Any]]]] = field(default_factory=list)
    working_folder: str = "."  # the supervisor's, where `mapping` starts from
