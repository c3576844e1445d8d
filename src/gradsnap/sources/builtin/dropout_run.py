"""The run that `--dropout` adds: the first step's backward pass, with dropout on."""

from typing import Any

import torch

from gradsnap.judge.dropout import judge_dropout
from gradsnap.launch import collective
from gradsnap.observe.instruments.dropout import DropoutWatch
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.dropout_settings import (
    find_settings,
    not_turned_on,
    recorded_dropout,
    turned_on,
)
from gradsnap.sources.builtin.step import Replay


def run_with_dropout(replay: Replay, fields: dict[str, Any]) -> Report:
    """Collective."""
    context, paths = replay.context, recorded_dropout(replay.task)
    settings = find_settings(replay.model, paths)
    replay.start()
    # Tensor-parallel ranks, which are neighbours, repeat each other's work and need the same masks.
    torch.manual_seed(1 + collective.rank() // context.sizes["tp"])
    with turned_on(settings.values()), DropoutWatch(replay.model) as watch:
        _, _, gradients = next(replay.phases())
    records, found = zip(*collective.gather((watch.record(gradients), list(settings))), strict=True)
    return judge_dropout(records, not_turned_on(paths, found), notes=context.notes, **fields)
