"""Find out, by trying, whether a step's results depend on how its rows are split or padded."""

import dataclasses
import math

import torch

from gradsnap.golden.keys import key_of
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.rules import Rule
from gradsnap.precision import PRECISIONS
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.matrix import RunSpec
from gradsnap.sources.builtin.memory import release_model
from gradsnap.sources.builtin.numerics import numerics
from gradsnap.sources.builtin.registry import TASKS, backend_named
from gradsnap.sources.builtin.step import Replay
from gradsnap.sources.builtin.tasks.task import Task

_SAME_LOSS = 1e-6


def find_dependence(task: Task, run: RunSpec, device: torch.device) -> None:
    """Fill in the manifest. Collective. It costs one more step, or two where the first differs."""
    manifest = task.reader.manifest
    entry, from_case = manifest.task, TASKS[manifest.task.kind].from_case
    backend = entry.default_backend if backend_named(run.backend).attention else run.backend
    other = dataclasses.replace(run, accumulate=run.accumulate + 1, backend=backend, dtype="fp32")
    matches, loss = _try(task, other, device, trims=True)
    entry.rows_interact = entry.sees_padding = False
    if not matches:
        as_wide, wide_loss = (False, loss) if from_case else _try(task, other, device, trims=False)
        entry.rows_interact = not as_wide
        entry.sees_padding = not from_case and (
            as_wide or not math.isclose(loss, wide_loss, rel_tol=_SAME_LOSS)
        )
    if entry.rows_interact:
        changed = "split in two" if entry.split == 1 else "split otherwise"
        kept = "keep the batch whole" if entry.split == 1 else f"have {entry.split} parts"
        cause = "Rows interact in this model or its loss, as they do in batch norm and in an auxiliary loss."
        if from_case:
            cause = "Either rows interact, as they do in batch norm, or the loss is not a mean over Case.count terms."
        manifest.warnings.append(
            f"The step changes when its rows are {changed}, so only runs that {kept} can match. {cause} For N "
            "ranks and micro-batches in all, record with --split N."
        )
        # A run whose gradients match has then joined its rows, so its buffers have no excuse.
        for buffer in manifest.buffers.values() if entry.split == 1 else ():
            buffer.follows_split = False
    elif entry.sees_padding:
        hint = " Built-in runs keep it under a golden recorded with --split N." * (
            task.trims and entry.split == 1
        )
        manifest.warnings.append(
            f"The step changes with the padding of its rows, so only runs that keep the batch's width can match.{hint}"
        )


def _try(task: Task, run: RunSpec, device: torch.device, trims: bool) -> tuple[bool, float]:
    """Whether the first step matches the golden, and its loss."""
    precision, usual, loss = PRECISIONS["fp32"], task.trims, math.nan
    context = Context(run, precision, task.reader, device)
    comparison = Comparison(task.reader, Rule(), "fp32", device.type)
    comparison.splits_rows, task.trims = True, trims
    release_model(task.reader.manifest)
    with numerics(precision, device, deterministic=True), context.cleanup:
        try:
            step, _, snapshot = next(Replay(task, context).phases())
            loss = float(snapshot.pieces[key_of("loss", step=step)][0].values)
            comparison.add_backward(snapshot, step)
        except (RuntimeError, ValueError, IndexError) as error:  # such as batch norm's, at a part of one row
            if run.nproc > 1 or isinstance(error, torch.OutOfMemoryError):
                raise
            return False, loss
        finally:
            task.trims = usual
    return comparison.verdict()[0] != "fail", loss
