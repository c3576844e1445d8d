"""Exchanges between ranks that also work in one process, and that strand no rank when one fails."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from gradsnap.errors import CouldNotRun, InputError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every rank's `value`, on every rank."""
    if world_size() == 1:
        return [value]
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
