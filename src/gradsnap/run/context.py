"""What a strategy, backend or layout is told about its run, and the hooks that it may set."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gradsnap.errors import CouldNotRun
from gradsnap.golden.reader import Reader
from gradsnap.launch import collective
from gradsnap.run.matrix import RunSpec, strategy_sizes
from gradsnap.run.precision import Precision
from gradsnap.snapshot.loading import load_weights
from gradsnap.snapshot.mapping import Mapping

Batch = dict[str, Any]
F = TypeVar("F", bound=Callable[..., Any])


def accepts_meta(function: F) -> F:
    """Mark a strategy or backend that can work on meta parameters, so that ranks load only their shards."""
    function.accepts_meta = True  # type: ignore[attr-defined]
    return function


def require_split(ranks: int, counts: dict[str, int]) -> None:
    for what, count in counts.items():
        if count % ranks:
            raise CouldNotRun(
                f"{ranks} ranks cannot split {count} {what}. Choose a size that divides {count}."
            )


@dataclass
class Hooks:
    """Where a strategy or backend joins the training step."""

    # Entered around each forward pass.
    around_forward: list[Callable[[], AbstractContextManager[Any]]] = field(default_factory=list)
    # Entered around each micro-batch's forward and backward; told whether it is the last.
    around_microbatch: Callable[[bool], AbstractContextManager[Any]] | None = None
    # Each turns one micro-batch into what this rank's model takes.
    prepare_batch: list[Callable[[Batch], Batch]] = field(default_factory=list)
    # Logits and targets to the summed loss.
    loss_sum: Callable[[Tensor, Tensor], Tensor] | None = None
    # Replaces the loop over micro-batches. It is given them, and a function from one's logits to its loss.
    schedule: Callable[[list[Batch], Callable[[Tensor, Batch], Tensor]], None] | None = None
    before_training: list[Callable[[], None]] = field(default_factory=list)
    before_step: list[Callable[[], None]] = field(default_factory=list)
    after_backward: list[Callable[[], None]] = field(default_factory=list)
    after_optimizer: list[Callable[[], None]] = field(default_factory=list)
    # Replace how the optimizer is made from parameters and settings, and how the norm for clipping is taken.
    make_optimizer: Callable[..., torch.optim.Optimizer] | None = None
    gradient_norm: Callable[[Any], float] | None = None
    # Globs of replicated parameters whose gradients tensor parallelism must sum over its ranks.
    partial_gradients: list[str] = field(default_factory=list)
    # The attention kernel that ran, given the loss.
    kernel: Callable[[Tensor | None], str | None] | None = None
    # Runs a block under activation checkpointing, in place of torch's function.
    checkpoint: Callable[..., Any] | None = None


@dataclass
class Needs:
    """What the parts of one run ask of each other."""

    sequence_multiple: int = 1  # of each sequence's padded length
    width_multiple: int = 1  # of a micro-batch's sequence dimension
    equal_shapes: bool = False  # of all micro-batches
    microbatches: int = 1
    autocast: bool = True  # off where the strategy has its own mixed-precision policy
    warm_up_passes: int = 0
    backend_splits_blocks: bool = False  # the backend does its own tensor and context parallelism


class Context:
    """Rows are split over `dp_size` ranks, and a strategy must average gradients over them, as DDP does."""

    def __init__(self, run: RunSpec, precision: Precision, reader: Reader, device: torch.device) -> None:
        self.run = run
        self.device = device
        self.precision = precision
        self.reader = reader
        self.mapping = Mapping()
        self.hooks = Hooks()
        self.needs = Needs()
        self.notes: list[str] = []
        self.failure_notes: list[str] = []  # reported only if the run fails
        self.cleanup = ExitStack()  # unwound when the run ends
        self.axes = strategy_sizes(run.strategy, run.nproc)
        self.sizes = _mesh_sizes(self.axes, run)
        self.batch: Batch | None = None  # the micro-batch whose forward pass is running
        self.dp_rank, self.dp_size = 0, 1
        for axis in ("ep", "dp_replicate", "dp_shard"):
            self.dp_rank = self.dp_rank * self.sizes[axis] + self.coordinate(axis)
            self.dp_size *= self.sizes[axis]

    @property
    def weight_dtype(self) -> torch.dtype:
        return getattr(torch, self.precision.weights)

    @property
    def compute_dtype(self) -> torch.dtype:
        return getattr(torch, self.precision.compute)

    def coordinate(self, axis: str) -> int:
        names = list(self.sizes)
        inner = math.prod(self.sizes[name] for name in names[names.index(axis) + 1 :])
        return collective.rank() // inner % self.sizes[axis]

    def mesh(self, *axes: str) -> DeviceMesh:
        """This rank's mesh over some of `pp`, `ep`, `dp_replicate`, `dp_shard`, `cp` and `tp`.

        `fsdp` is `dp_shard` and `cp` as one axis, and `dp` is those and `dp_replicate`: all that
        gradients are averaged over. `unit` has one rank, and goes with `dp`.
        """
        sizes = dict(self.sizes)
        if "cp" not in axes and "dp_shard" not in axes:
            tp = sizes.pop("tp")
            sizes["fsdp"] = sizes.pop("dp_shard") * sizes.pop("cp")
            if "dp" in axes:
                sizes |= {"dp": sizes.pop("dp_replicate") * sizes.pop("fsdp"), "unit": 1}
            sizes["tp"] = tp
        return _device_mesh(self.device.type, tuple(sizes.items()))[axes]

    def stage_layers(self, count: int) -> range:
        """Which of `count` blocks this rank's pipeline stage runs."""
        stage, stages = self.coordinate("pp"), self.sizes["pp"]
        if count < stages:
            raise CouldNotRun(f"{stages} pipeline stages cannot split {count} layers. Use at most {count}.")
        return range(count * stage // stages, count * (stage + 1) // stages)

    def load_weights(self, model: nn.Module) -> None:
        """Load the golden's weights into `model`, through `self.mapping`."""
        load_weights(model, self.reader, self.mapping)

    @contextlib.contextmanager
    def forward_pass(self, batch: Batch) -> Iterator[None]:
        with ExitStack() as stack:
            self.batch = batch
            stack.callback(setattr, self, "batch", None)
            if self.precision.mixed and self.needs.autocast:
                stack.enter_context(torch.autocast(self.device.type, self.compute_dtype))
            for make in self.hooks.around_forward:
                stack.enter_context(make())
            yield


@functools.cache
def _device_mesh(device_type: str, sizes: tuple[tuple[str, int], ...]) -> DeviceMesh:
    # Kept for the life of the rank: starting NCCL communicators costs more than a small run.
    names, shape = zip(*sizes, strict=True)
    return init_device_mesh(device_type, shape, mesh_dim_names=names)


def _mesh_sizes(axes: dict[str, int], run: RunSpec) -> dict[str, int]:
    homes = {"ddp": "dp_replicate", "sp": "tp", "tp": "tp", "cp": "cp", "pp": "pp", "ep": "ep"}
    sizes = dict.fromkeys(("pp", "ep", "dp_replicate", "dp_shard", "cp", "tp"), 1)
    for name, size in axes.items():
        sizes[homes.get(name, "dp_shard")] *= size
    if "hsdp" in axes or ((run.mfsdp_sharding or "").startswith("hybrid") and "ddp" not in axes):
        total = sizes["dp_shard"]
        replicas = next((factor for factor in range(2, total + 1) if total % factor == 0), 1)
        sizes["dp_replicate"], sizes["dp_shard"] = replicas, total // replicas
    return sizes
