"""Wait for the other ranks in a way that can say who is missing, and can give up. A collective does neither."""

import math
import os
import sys
import time

import torch.distributed as dist

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.launch import collective

WAIT_VARIABLE = "GRADSNAP_WAIT"
_DEFAULT_WAIT_SECONDS = 300  # under NCCL's 600, after which a rank that waits elsewhere kills the job
_SILENT_SECONDS = 10
_MET, _ABANDONED = "met", "abandoned"


def wait_seconds() -> float:
    text = os.environ.get(WAIT_VARIABLE) or _DEFAULT_WAIT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise InputError(f"{WAIT_VARIABLE} is '{text}'. Give a number of seconds, above 0 and up to 1000000.")
    return seconds


def meet_in(function: str) -> None:
    """The start of a function that the user must call on every rank."""
    if collective.world_size() > 1:
        store = dist.distributed_c10d._get_default_store()
        advice = "Call it on every rank, and not under `if rank == 0`."
        meet(store, collective.rank(), collective.world_size(), f"call {function}", advice)


def meet(store: dist.Store, rank: int, size: int, purpose: str, advice: str) -> None:
    """Return on every rank that has come, or raise on them all."""
    limit, started = wait_seconds(), time.monotonic()
    try:
        meeting = _arrive(store, rank, size)
        announced = False
        while not meeting.check(["outcome"]):
            waited = time.monotonic() - started
            if waited > limit:
                meeting.compare_set("outcome", "", _ABANDONED)
            elif waited > min(_SILENT_SECONDS, limit / 2) and not announced:
                announced = True
                if _first_present(meeting, size) == rank and (absent := _absent(meeting, size)):
                    waits = f"gradsnap: rank {rank} is waiting for {absent} to {purpose}."
                    print(f"{waits} {advice} It gives up after {limit:g} s.", file=sys.stderr, flush=True)
            time.sleep(min(0.2, 0.0005 + waited / 10))
        if meeting.get("outcome").decode() == _MET:
            return
        absent = _absent(meeting, size) or "a late rank"
    except dist.DistError:
        raise CouldNotRun(
            f"Rank {rank} was waiting for the others to {purpose}, and the job's first rank or its launcher "
            f"has ended. {advice}"
        ) from None
    raise CouldNotRun(
        f"Rank {rank} gave up after {time.monotonic() - started:.0f} s of waiting for {absent} to {purpose}. "
        f"{advice} For ranks that are only slow, set {WAIT_VARIABLE} to more seconds."
    )


def _arrive(store: dist.Store, rank: int, size: int) -> dist.Store:
    """At the next meeting that is still open, so that ranks get back in step after one was abandoned."""
    while True:
        number = store.add(f"gradsnap/meetings of/{rank}", 1)
        meeting = dist.PrefixStore(f"gradsnap/meeting/{number}", store)
        if not meeting.check(["outcome"]):
            break
    meeting.set(str(rank), "here")
    if meeting.add("count", 1) == size:
        meeting.compare_set("outcome", "", _MET)
    return meeting


def _first_present(meeting: dist.Store, size: int) -> int:
    return next(rank for rank in range(size) if meeting.check([str(rank)]))


def _absent(meeting: dist.Store, size: int) -> str:
    return collective.name_ranks([rank for rank in range(size) if not meeting.check([str(rank)])])
