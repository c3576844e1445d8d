"""Which optimizer a run builds: the golden's, or the user's own, which a golden never names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.frameworks.adapter import FlatRange, Interleaved
from gradsnap.frameworks.walking import unwrap
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.plugins import load_plugin
from gradsnap.sources.builtin.checkpoints import is_whole
from gradsnap.sources.builtin.tasks.task import Task
from gradsnap.sources.builtin.tasks.user_case import UserCase


def case_optimizer(task: Task) -> Callable[[nn.Module], Any] | None:
    return task.case.optimizer if isinstance(task, UserCase) else None


def build_own(model: nn.Module, code: str | None, task: Task) -> torch.optim.Optimizer:
    make: Any = load_plugin("optimizers", code) if code else case_optimizer(task)
    if make is None:
        raise InputError(
            "The golden was recorded with your own optimizer, and a golden never names code to run. Give it "
            "again, with --optimizer FILE.py:NAME or in the Case."
        )
    if torch.optim.Optimizer in getattr(make, "__mro__", ()):
        optimizer = make([p for p in model.parameters() if p.requires_grad])
    else:
        optimizer = make(unwrap(model)) if callable(make) else None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"{code or 'The optimizer of the case'} gave no optimizer. Make it a function from the model to one "
            "torch.optim.Optimizer, or such a class."
        )
    return optimizer


def cut_matrix(parameters: Parameters) -> str | None:
    """A matrix that an optimizer would not see as the golden's did, if there is one. A DTensor is whole."""
    for bound in parameters.bound:
        if len(bound.storage.shape()) == 2 and bound.storage.parameter.requires_grad:
            flat = isinstance(bound.storage.weight(), FlatRange | Interleaved)
            if flat or not is_whole(parameters, bound):
                return bound.names[0]
    return None


def refuse_muon(what: str) -> CouldNotRun:
    return CouldNotRun(
        f"torch's Muon needs each matrix whole or as an even DTensor, and {what}. Use ddp, fsdp2, tp or pp with "
        "a transformers backend, or give a Muon of your own with --optimizer FILE.py:NAME."
    )
