"""Run jobs in this process, as one rank of the user's own torchrun or Slurm job."""

import atexit
import contextlib
import faulthandler
import itertools
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from gradsnap.errors import CouldNotRun, InputError, Unavailable
from gradsnap.launch import collective
from gradsnap.launch.gpus import Seat, backend_for, count_gpus
from gradsnap.launch.meeting import WAIT_VARIABLE, meet, wait_seconds
from gradsnap.launch.protocol import Failure, Job, Ranks, run_job
from gradsnap.launch.rank import quiet_libraries, use_gpu

_GRACE = timedelta(seconds=20)
_GLOO_ADVICE = (
    "gradsnap needs gloo between nodes, in CUDA runs too. Set GLOO_SOCKET_IFNAME on each node to the "
    "network interface that reaches the others, as `ip address` names it."
)
_job_numbers = itertools.count()
# Kept, since a thread of gloo's that frees it while Python is ending aborts the rank.
_last_collective: dist.Work | None = None


class JoinedRanks:
    """Making one is collective. It uses the user's process group, if there is one."""

    def __init__(self, rank: int, size: int, local_rank: int) -> None:
        self._rank, self._size = rank, size
        gpus, joins = _visible_gpus(), not dist.is_initialized()
        self._sets_tf32 = joins
        if joins:
            # One group serves all the job's runs, whichever device comes first. NCCL starts on first use.
            self._join(backend_for("cuda" if gpus and dist.is_nccl_available() else "cpu"))
        seat = Seat(socket.gethostname(), local_rank, gpus, os.environ.get("NCCL_HOSTID"))
        self._seats = collective.gather(seat)
        if joins and all(seat.gpus for seat in self._seats):
            use_gpu(self._seats, rank)

    def gpu_count(self) -> int:
        return count_gpus(self._seats)

    def release(self) -> None:
        """The ranks are not ours to restart."""

    def run(self, job: Job, progress: Callable[[str], None]) -> Any:
        if job.ranks.device == "cuda":
            self._prepare_cuda(job.ranks)
        with self._watchdog(job.timeout, f"timed out after {job.timeout} s"):
            result = run_job(job, progress)
            failure = self._agree(result if isinstance(result, Failure) else None)
        if failure is not None:
            raise failure.kind(failure.message)
        return result

    def _prepare_cuda(self, ranks: Ranks) -> None:
        if without := [rank for rank, seat in enumerate(self._seats) if not seat.gpus]:
            raise Unavailable(
                f"torch sees no GPU on {collective.name_ranks(without)}, first on "
                f"{self._seats[without[0]].host}. Give every task one, or use --device cpu."
            )
        # cuBLAS reads it once, so the first CUDA run decides.
        if self._sets_tf32 and not ranks.tf32:
            os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
        self._sets_tf32 = False

    def _join(self, backend: str) -> None:
        quiet_libraries()
        store, seconds = self._reach_store(), wait_seconds()
        meet(store, self._rank, self._size, "join the job", "Run the same command on every node.")
        with self._watchdog(seconds, f"was not reached by gloo within {seconds:g} s. {_GLOO_ADVICE}"):
            try:
                group_store = dist.PrefixStore("gradsnap/group", store)
                dist.init_process_group(backend, store=group_store, rank=self._rank, world_size=self._size)
            except RuntimeError as error:
                raise CouldNotRun(
                    f"Rank {self._rank} on {socket.gethostname()} cannot connect to the other ranks. "
                    f"{_GLOO_ADVICE} torch says: {str(error).splitlines()[0]}"
                ) from None
        atexit.register(_leave)

    def _reach_store(self) -> dist.Store:
        if "MASTER_ADDR" not in os.environ:
            os.environ["MASTER_ADDR"] = _first_slurm_node()
        os.environ.setdefault("MASTER_PORT", str(20000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 10000))
        timeout = timedelta(seconds=wait_seconds())
        try:
            store, _, _ = next(dist.rendezvous("env://", self._rank, self._size, timeout=timeout))
        except dist.DistError as error:
            address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            raise CouldNotRun(
                f"Rank {self._rank} on {socket.gethostname()} did not meet the other ranks at {address}: "
                f"{str(error).splitlines()[0].rstrip('.')}. Check MASTER_ADDR and MASTER_PORT, and that every "
                f"rank started. For ranks that are only slow, set {WAIT_VARIABLE} to more seconds."
            ) from None
        store.set_timeout(dist.default_pg_timeout)  # groups that are made later wait on it too
        return store

    def _agree(self, failure: Failure | None) -> Failure | None:
        """Through the store, since the process group may be in the middle of a collective."""
        store, prefix = dist.distributed_c10d._get_default_store(), f"gradsnap/{next(_job_numbers)}"
        store.set(f"{prefix}/{self._rank}", pickle.dumps(failure))  # type: ignore[arg-type]
        keys = [f"{prefix}/{rank}" for rank in range(self._size)]
        try:
            store.wait(keys, _GRACE if failure else timedelta(days=1))
        except dist.DistError:
            why = failure.message if failure else "the store was lost"
            self._give_up(f"failed, and the others did not: {why}")
        return next(filter(None, map(pickle.loads, store.multi_get(keys))), None)

    @contextlib.contextmanager
    def _watchdog(self, seconds: float | None, why: str) -> Iterator[None]:
        timer = threading.Timer(seconds or threading.TIMEOUT_MAX, self._give_up, [why])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _give_up(self, why: str) -> NoReturn:
        print(f"gradsnap: rank {self._rank} {why}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback()
        os._exit(3)


def _visible_gpus() -> tuple[str, ...]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return tuple(str(torch.cuda.get_device_properties(index).uuid) for index in range(count))


def _leave() -> None:
    """Together: torchrun kills all ranks when one exits with a failure, and rank 0 may still be reporting."""
    global _last_collective
    if dist.is_initialized():
        sys.stdout.flush()
        _last_collective = dist.all_reduce(torch.zeros(1), async_op=True)
        _last_collective.wait()
        dist.destroy_process_group()


def _first_slurm_node() -> str:
    command = ["scontrol", "show", "hostnames", os.environ.get("SLURM_STEP_NODELIST", "")]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        raise InputError("scontrol did not name the job's first node. Set MASTER_ADDR to it.") from None
