"""Run plain_training.py's steps as a loop that checks itself, for many scenarios in one launch of ranks.

    python checked_loop.py SCENARIOS.json REPORTS.pickle

A scenario has a `golden`, the script's words for each of its `launches`, and whether to check `dropout` too.
"""

import json
import pickle
import sys
from pathlib import Path

import torch
from plain_training import Training, join_ranks, parser

import gradsnap


def checks(golden, launches, dropout):
    """Yields each check's report."""
    for words in launches:
        args = parser.parse_args(words)
        torch.manual_seed(0)
        training = Training(args, golden.load_weights)
        model, share = training.model, (training.dp_rank, training.dp_size)
        for step in training.steps_left():
            batch = golden.batch(*share, step=training.next_batch)
            loss, logits = training.backward(batch)
            yield golden.check(model, loss=loss, logits=logits, dtype=args.dtype, step=step)
            if golden.optimizer_settings:
                yield golden.check_update(model, grad_norm=training.update())
        if args.save:
            training.save()
    if dropout:
        yield golden.check_dropout(model, lambda: training.backward(batch))


def until_one_fails(golden, launches, dropout):
    reports = []
    for report in checks(gradsnap.load(golden), launches, dropout):
        reports.append(report)
        if not report.passed:
            break
    return reports


if __name__ == "__main__":
    join_ranks()
    reports = [until_one_fails(**scenario) for scenario in json.loads(Path(sys.argv[1]).read_text())]
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        Path(sys.argv[2]).write_bytes(pickle.dumps(reports))
