"""Run jobs in this process, as one rank of the user's own torchrun or Slurm job."""

import atexit
import faulthandler
import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from gradsnap.errors import InputError
from gradsnap.launch.protocol import Failure, Job, Ranks, run_job
from gradsnap.launch.rank import backend_for, quiet_libraries, use_gpu

_GRACE = timedelta(seconds=20)
_job_numbers = itertools.count()


class JoinedRanks:
    def __init__(self, rank: int, size: int, local_rank: int, local_size: int) -> None:
        self._rank, self._size, self._local = rank, size, (local_rank, local_size)

    def gpu_count(self) -> int:
        return torch.cuda.device_count()

    def release(self) -> None:
        """The ranks are not ours to restart."""

    def run(self, job: Job, progress: Callable[[str], None]) -> Any:
        watchdog = threading.Timer(
            job.timeout or threading.TIMEOUT_MAX, self._give_up, [f"timed out after {job.timeout} s"]
        )
        watchdog.daemon = True
        watchdog.start()
        try:
            if not dist.is_initialized():
                self._join(job.ranks)
            result = run_job(job, progress)
            failure = self._agree(result if isinstance(result, Failure) else None)
        finally:
            watchdog.cancel()
        if failure is not None:
            raise failure.kind(failure.message)
        return result

    def _join(self, ranks: Ranks) -> None:
        quiet_libraries()
        if "MASTER_ADDR" not in os.environ:
            os.environ["MASTER_ADDR"] = _first_slurm_node()
        os.environ.setdefault("MASTER_PORT", str(20000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 10000))
        if ranks.device == "cuda":
            if not ranks.tf32:
                os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
            use_gpu(*self._local, self._rank)
        dist.init_process_group(backend_for(ranks.device), rank=self._rank, world_size=self._size)
        atexit.register(_leave)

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

    def _give_up(self, why: str) -> NoReturn:
        print(f"gradsnap: rank {self._rank} {why}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback()
        os._exit(3)


def _leave() -> None:
    """Together: torchrun kills all ranks when one exits with a failure, and rank 0 may still be reporting."""
    if dist.is_initialized():
        sys.stdout.flush()
        dist.all_reduce(torch.zeros(1))
        dist.destroy_process_group()


def _first_slurm_node() -> str:
    command = ["scontrol", "show", "hostnames", os.environ.get("SLURM_STEP_NODELIST", "")]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        raise InputError("scontrol did not name the job's first node. Set MASTER_ADDR to it.") from None
