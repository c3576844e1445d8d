"""One rank that gradsnap started: set up once, then run jobs until told to stop."""

import faulthandler
import os
import signal
import sys
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gradsnap.environment import package_problem
from gradsnap.errors import CouldNotRun
from gradsnap.launch.gpus import Seat, backend_for, nccl_settings
from gradsnap.launch.protocol import Failure, Ranks, run_job

# The supervisor ends a stuck run, with stacks. The process group must not give up first.
_GROUP_TIMEOUT = timedelta(days=1)


def output_path(folder: Path, rank: int, kind: str) -> Path:
    return folder / f"rank{rank}.{kind}"


def quiet_libraries() -> None:
    if not package_problem("transformers"):
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()


def rank_main(
    rank: int, ranks: Ranks, folder: Path, pipes: list[Connection], inherited: list[Connection]
) -> None:
    pipe = pipes[rank]
    for other in (*inherited, *pipes[:rank], *pipes[rank + 1 :]):
        other.close()
    if not os.environ.get("GRADSNAP_VERBOSE"):
        log = os.open(output_path(folder, rank, "log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        quiet_libraries()
    stacks = os.open(output_path(folder, rank, "stack"), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    problem = None
    try:
        _join(rank, ranks, folder)
    except Exception as error:
        problem = Failure(CouldNotRun, f"It could not start on {ranks.device}: {error}", expected=False)

    def progress(text: str) -> None:
        if rank == 0:
            pipe.send(("progress", text))

    while True:
        try:
            job = pipe.recv()
        except EOFError:
            os._exit(0)
        result: Any = problem or run_job(job, progress)
        sys.stdout.flush()
        sys.stderr.flush()
        pipe.send(("done", result if rank == 0 or isinstance(result, Failure) else None))


def _join(rank: int, ranks: Ranks, folder: Path) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks.count))
    os.environ.update(LOCAL_WORLD_SIZE=str(ranks.count))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if ranks.count > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks.count))
    if ranks.device == "cuda":
        # Transformer Engine asks cuBLAS for TF32 whatever torch says, and only this stops it.
        os.environ.pop("NVIDIA_TF32_OVERRIDE", None)
        if not ranks.tf32:
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        # Our ranks all see the same GPUs, under the same numbers.
        gpus, nccl_host = tuple(map(str, range(torch.cuda.device_count()))), os.environ.get("NCCL_HOSTID")
        use_gpu([Seat("localhost", other, gpus, nccl_host) for other in range(ranks.count)], rank)
    # A file, so that there is no port to choose or to expose.
    store = dist.FileStore(str(folder / "store"), ranks.count)
    dist.init_process_group(
        backend_for(ranks.device), store=store, rank=rank, world_size=ranks.count, timeout=_GROUP_TIMEOUT
    )


def use_gpu(seats: list[Seat], rank: int) -> None:
    os.environ.update(nccl_settings(seats, rank, os.environ))
    torch.cuda.set_device(seats[rank].number)
