"""A watched script's seeds: one where it sets none, and others where a launch must see what depends on them."""

import functools
import itertools
import multiprocessing
import os
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradsnap.sources.command.patching import wrap
from gradsnap.sources.command.sandbox.inside import mark_run_changed

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "LOCAL_RANK")


def seed_by_rank(shift: bool) -> None:
    """Ranks get different seeds, as they would from the system, so that a missing broadcast still shows.

    With `shift`, the script draws other samples, masks and weights than it otherwise would, whatever it seeds.
    """
    rank = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0")
    process = f"{rank} {multiprocessing.current_process().name} {shift}"
    seeds = (zlib.crc32(f"{process} {number}".encode()) for number in itertools.count())
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(next(seeds))
    fresh = functools.partial(zlib.crc32, process.encode())
    counter = itertools.count()

    def seeded(seed_with: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        seed = args[0] if args else kwargs.pop("seed", kwargs.pop("a", None))
        if seed is None:  # a forked loader's workers have each been given a seed of their own by now
            seed = fresh((torch.initial_seed() + next(counter)) % 2**32)
        elif shift and type(seed) is int:
            mark_run_changed()
            seed += 1
        return seed_with(seed, *args[1:], **kwargs)

    for owner, name in ((random, "seed"), (np.random, "seed"), (np.random, "default_rng")):
        wrap(owner, name, seeded)
    if shift:
        wrap(torch, "manual_seed", seeded)


def reseed_generators() -> None:
    seed = torch.initial_seed() // 2 % 2**31 + 12345
    for seed_with in (torch.manual_seed, random.seed, np.random.seed):
        seed_with(seed)


def python_generators() -> int:
    """A digest of the states of Python's and numpy's own generators."""
    state: Any = np.random.get_state()
    return hash((random.getstate(), state[1].tobytes(), state[2]))


class DrawTwice(TorchDispatchMode):
    """Takes the second of two draws, which is another one whichever generator a script uses."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if torch.Tag.nondeterministic_seeded in func.tags:
            mark_run_changed()
            func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
