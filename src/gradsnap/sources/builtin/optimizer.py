"""The golden's optimizer, and clipping by a norm that counts each element once under any layout."""

import functools
import math
import weakref
from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradsnap.errors import InputError, require_choice
from gradsnap.frameworks.fsdp1 import is_flattened
from gradsnap.frameworks.walking import storage_of
from gradsnap.golden.keys import parse_key
from gradsnap.golden.manifest import OptimizerSettings
from gradsnap.golden.optimizers import OPTIMIZERS, rate_factor
from gradsnap.launch import collective
from gradsnap.observe.monitor import learning_rates
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.sources.builtin.muon import MuonWithAdamW


def make_optimizer(parameters: Iterable[nn.Parameter], settings: OptimizerSettings) -> torch.optim.Optimizer:
    require_choice("optimizer", settings.name, OPTIMIZERS)
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if settings.name == "muon" and any(is_flattened(p) for p in trained):
        raise InputError("Muon needs whole matrices, and FSDP1 has flattened them. Use fully_shard.")
    if settings.weight_decay and trained and all(is_flattened(p) for p in trained):
        raise InputError(
            "The golden's optimizer decays only matrices, and FSDP1 has flattened these parameters. With "
            "use_orig_params=True, build the optimizer before wrapping. Without it, record with --weight-decay 0."
        )
    axes = lambda parameter: len(storage_of("", parameter).shape())  # noqa: E731
    matrices = [p for p in trained if settings.name == "muon" and axes(p) == 2]
    trained = [p for p in trained if axes(p) != 2] if matrices else trained
    groups = [
        {"params": [p for p in trained if axes(p) >= 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if axes(p) < 2], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if settings.name == "muon":
        return MuonWithAdamW(matrices, groups, settings)
    # Not foreach: it cannot mix plain tensors and DTensors, nor DTensors of different meshes.
    if settings.name == "sgd":
        return torch.optim.SGD(groups, settings.lr, momentum=settings.beta1, foreach=False)
    return torch.optim.AdamW(
        groups, settings.lr, (settings.beta1, settings.beta2), settings.eps, foreach=False
    )


def make_schedule(optimizer: torch.optim.Optimizer, settings: OptimizerSettings, steps: int) -> LambdaLR:
    return LambdaLR(optimizer, functools.partial(rate_factor, settings, steps))


class RateWatch:
    """The learning rates that any optimizer steps with, for as long as this lives."""

    def __init__(self) -> None:
        self.seen: set[float] = set()
        _watches().add(self)


@functools.cache
def _watches() -> weakref.WeakSet[RateWatch]:
    """One hook serves all. Removing it as a watch is collected could change torch's hooks while they run."""
    watches = weakref.WeakSet[RateWatch]()

    def note(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for watch in watches:
            watch.seen |= learning_rates(optimizer.param_groups)

    register_optimizer_step_pre_hook(note)
    return watches


def gradient_norm(snapshot: Snapshot) -> float:
    """Collective. Replicas hold the same box, and count once."""
    gradients = (key for key in snapshot.pieces if parse_key(key).kind == "grad")
    pieces = {(key, piece.offset): piece for key in gradients for piece in snapshot.pieces[key]}
    norms = [torch.linalg.vector_norm(piece.unscaled(), dtype=torch.float64) for piece in pieces.values()]
    # Every rank gets every box, so each is 16 bytes and no object.
    names = np.array(
        [xxhash.xxh3_64_intdigest(repr((key, *map(int, at))).encode()) for key, at in pieces], np.uint64
    )
    local = np.array(torch.stack(norms).tolist() if norms else [])
    names, found = map(np.concatenate, zip(*collective.gather((names, local)), strict=True))
    return math.hypot(*found[np.sort(np.unique(names, return_index=True)[1])])


def clip_factor(norm: float, settings: OptimizerSettings) -> float:
    """As torch.nn.utils.clip_grad_norm_ computes it."""
    return min(1.0, settings.clip / (norm + 1e-6)) if settings.clip else 1.0
