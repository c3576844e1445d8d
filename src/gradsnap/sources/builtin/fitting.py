"""Whether a step fits its device whole, or must run block by block."""

import collections
import math
import os

import torch

from gradsnap.errors import CouldNotRun
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.task_kinds import TASKS
from gradsnap.precision import Precision
from gradsnap.sources.builtin.matrix import RunSpec
from gradsnap.sources.builtin.registry import backend_named
from gradsnap.sources.builtin.tasks.task import Task

_USABLE = 0.9


def total_memory(device: torch.device) -> int:
    """Not free memory, so that one machine always makes the same choice."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def elements_block_by_block(task: Task) -> int:
    """The most that are held at once: one block and all that is outside the blocks, with gradients and activations."""
    manifest, sizes = task.reader.manifest, collections.Counter[str]()
    blocks = [name for name in manifest.boundaries if name.rpartition(".")[2].isdigit()]
    for name in manifest.parameters:
        block = next((block for block in blocks if name.startswith(f"{block}.")), "")
        sizes[block] += math.prod(manifest.parameter_shape(name))
    outside = sizes.pop("", 0)
    # Each block's input is kept, and the logits.
    activations = task.activation_elements() * (0.05 + 1 / max(1, len(blocks)))
    return 2 * (outside + max(sizes.values(), default=0)) + int(activations)


def runs_block_by_block(task: Task, run: RunSpec, precision: Precision, device: torch.device) -> bool:
    """Raises CouldNotRun where it must and cannot."""
    manifest, size = task.reader.manifest, getattr(torch, precision.weights).itemsize
    if not run.block_by_block and run.nproc > 1:
        return False
    least, memory = size * (manifest.parameter_count() + _trained(manifest)), total_memory(device)
    activations = task.activation_elements() * getattr(torch, precision.compute).itemsize / run.accumulate
    if not run.block_by_block and least + activations <= _USABLE * memory:
        return False
    # The activations are a generous guess, and another backend may do what cannot be run so.
    if not run.block_by_block and least <= memory and not backend_named(run.backend).attention:
        return False
    obstacle = _obstacle(manifest, run)
    if obstacle and run.block_by_block:
        raise CouldNotRun(f"Block by block, {obstacle}")
    if obstacle and least > memory:
        raise CouldNotRun(
            f"The weights and gradients take {least / 2**30:.3g} GiB, and this device has {memory / 2**30:.3g}. "
            f"Block by block they might fit, but {obstacle}"
        )
    return not obstacle


def _trained(manifest: Manifest) -> int:
    names = (name for name, entry in manifest.parameters.items() if entry.gradient == "recorded")
    return sum(math.prod(manifest.parameter_shape(name)) for name in names)


def _obstacle(manifest: Manifest, run: RunSpec) -> str | None:
    sharded = "use --strategy fsdp2 on enough ranks."
    if run.strategy != "single":
        return "a model runs on one rank, with no strategy. Drop --strategy, or --block-by-block."
    if manifest.optimizer is not None:
        return f"there are no optimizer steps, which need every gradient at once. Record without --steps, or {sharded}"
    if TASKS[manifest.task.kind].from_case:
        return f"a case cannot run, since its own code builds the whole model. Run it whole, or {sharded}"
    if not any(name.rpartition(".")[2].isdigit() for name in manifest.boundaries):
        return "a model needs an nn.ModuleList of blocks. Run it whole."
    given = {"--compile": run.compile, "--checkpointing": run.checkpointing, "--dropout": run.dropout}
    if flag := next((flag for flag, on in (given | {"fp8": run.dtype == "fp8"}).items() if on), None):
        return f"{flag} cannot be checked, since each block is already run twice. Drop it, or {sharded}"
    if not manifest.sketched and 4 * _trained(manifest) > _USABLE * total_memory(torch.device("cpu")):
        return (
            "a full golden's gradients wait in the host's memory, and these do not fit. Record with --sketch."
        )
    return None
