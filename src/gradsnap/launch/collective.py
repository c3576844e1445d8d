"""Exchanges between ranks that also work in one process, and that strand no rank when one fails."""

import atexit
import functools
import itertools
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from gradsnap.errors import CouldNotRun, InputError

T = TypeVar("T")
_BUCKET_ELEMENTS = 2**19
_SETTLE_SECONDS = 0.1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def name_ranks(ranks: Sequence[int]) -> str:
    """`ranks 1, 4-7`, or nothing for none."""
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda p: p[1] - p[0])
    ]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return spans and f"{'ranks' if len(ranks) > 1 else 'rank'} {spans}"


@functools.cache
def _settle_at_exit() -> None:
    """gloo's threads free a collective's tensors after it returns, and abort the rank if Python is ending then."""
    atexit.register(time.sleep, _SETTLE_SECONDS)


def gather(value: T) -> list[T]:
    """Every rank's `value`, on every rank."""
    if world_size() == 1:
        return [value]
    _settle_at_exit()
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def gather_to_first(value: T) -> list[T]:
    """Every rank's `value` on rank 0, and nothing elsewhere."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if rank() == 0 else []
    dist.gather_object(value, values or None, dst=0)
    return values


def reduce_in_place(arrays: Sequence[np.ndarray], largest: bool = False) -> None:
    """Make each element the sum of all ranks', or their largest. Unlike a gather's, its memory is constant."""
    if world_size() == 1:
        return
    # The user's own group may have only NCCL.
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    device = "cpu" if "cpu" in devices else devices[0]
    ends = itertools.accumulate(array.size for array in arrays)
    for _, pairs in itertools.groupby(zip(ends, arrays, strict=True), lambda p: p[0] // _BUCKET_ELEMENTS):
        bucket = [array for _, array in pairs]
        flat = torch.from_numpy(np.concatenate(bucket, axis=None)).to(device)
        if flat.numel():
            dist.all_reduce(flat, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM)
        for array, values in zip(bucket, flat.cpu().split([array.size for array in bucket]), strict=True):
            array[...] = values.numpy().reshape(array.shape)


def fail_together(work: Callable[[], T]) -> T:
    """Do local `work` on every rank. If it raises on any, it raises on all."""
    if world_size() == 1:
        return work()
    failure: tuple[type[Exception], str] | None = None
    try:
        result = work()
    except (InputError, CouldNotRun) as error:
        failure = (type(error), str(error))
    except OSError as error:
        failure = (OSError, str(error))
    except Exception:
        failure = (CouldNotRun, f"Rank {rank()} failed:\n{traceback.format_exc()}")
    for reported in gather(failure):
        if reported is not None:
            raise reported[0](reported[1])
    return result


def on_first(work: Callable[[], T]) -> T:
    """Do `work` on rank 0, and give every rank its result or its error."""
    results: list[Any] = gather(fail_together(lambda: work() if rank() == 0 else None))
    return results[0]
