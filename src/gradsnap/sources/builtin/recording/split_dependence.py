"""Find out, by trying, whether a step's results depend on how its rows are split or padded."""

import dataclasses
import math

import torch

from gradsnap.golden.keys import key_of
from gradsnap.golden.task_kinds import TASKS
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.rules import Rule
from gradsnap.observe.plan import Plan
from gradsnap.observe.run import measured
from gradsnap.sources.builtin.matrix import RunSpec
from gradsnap.sources.builtin.memory import release_model
from gradsnap.sources.builtin.registry import backend_named
from gradsnap.sources.builtin.source import OwnStep

_SAME_LOSS = 1e-6


def find_dependence(source: OwnStep, plan: Plan) -> None:
    """Fill in the manifest. Collective. It costs one more step, or two where the first differs."""
    task, run = source.task, source.spec
    manifest = task.reader.manifest
    entry, from_case = manifest.task, TASKS[manifest.task.kind].from_case
    backend = entry.default_backend if backend_named(run.backend).attention else run.backend
    other = dataclasses.replace(run, accumulate=run.accumulate + 1, backend=backend, dtype="fp32")
    matches, loss = _try(source, plan, other, trims=True)
    entry.rows_interact = entry.sees_padding = False
    if not matches:
        as_wide, wide_loss = (False, loss) if from_case else _try(source, plan, other, trims=False)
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
        if entry.split == 1:
            for buffer in manifest.buffers.values():
                buffer.follows_split = False
    elif entry.sees_padding:
        hint = ""
        if task.trims and entry.split == 1:
            hint = " Built-in runs keep it under a golden recorded with --split N."
        manifest.warnings.append(
            f"The step changes with the padding of its rows, so only runs that keep the batch's width can match.{hint}"
        )


def _try(source: OwnStep, plan: Plan, spec: RunSpec, trims: bool) -> tuple[bool, float]:
    """Whether the first step matches the golden, and its loss."""
    task = source.task
    usual, task.trims = task.trims, trims
    release_model(task.reader.manifest)
    try:
        with source.replay(plan, spec) as replay:
            step, kinds, snapshot, _ = next(replay.phases(range(1, 2)))
            loss = float(snapshot.pieces[key_of("loss", step=step)][0].values)
            phase = measured(snapshot, task.reader, step, kinds)
    except (RuntimeError, ValueError, IndexError) as error:  # such as batch norm's, at a part of one row
        if spec.nproc > 1 or isinstance(error, torch.OutOfMemoryError):
            raise
        return False, math.nan
    finally:
        task.trims = usual
    comparison = Comparison(task.reader, Rule(), "fp32", spec.device)
    comparison.splits_rows = True
    comparison.add(phase._replace(snapshot=None))
    return comparison.verdict()[0] != "fail", loss
