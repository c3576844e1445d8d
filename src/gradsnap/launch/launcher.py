"""Run jobs on ranks of our own, through one fork server for the life of the process. Imports no torch."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.launch.protocol import Failure, Job


class Launcher(Protocol):
    def gpu_count(self) -> int:
        """The GPUs that the ranks see between them."""

    def run(self, job: Job, progress: Callable[[str], None]) -> Any:
        """Rank 0's result. Raises InputError or CouldNotRun."""

    def release(self) -> None:
        """Start the next job on fresh ranks, where that is possible."""


class OwnRanks:
    def __init__(self) -> None:
        self._scratch = tempfile.mkdtemp(prefix="gradsnap-")
        self._pipe, theirs = multiprocessing.Pipe()
        self._gpus: int | None = None
        # A session of its own: Ctrl-C reaches only us, and one signal reaches everything that it started.
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-m", "gradsnap.launch.server", str(theirs.fileno()), self._scratch],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()
        atexit.register(self.close)

    @property
    def closed(self) -> bool:
        return self._pipe.closed

    def gpu_count(self) -> int:
        if self._gpus is None:
            self._gpus = self._answer(lambda text: None)
        return self._gpus

    def run(self, job: Job | None, progress: Callable[[str], None]) -> Any:
        if self.closed:
            raise CouldNotRun("The process that starts ranks died in an earlier run. Run this one again.")
        self.gpu_count()  # the server's first message
        self._pipe.send((job, (dict(os.environ), os.getcwd(), sys.path)))
        result = self._answer(progress)
        if isinstance(result, Failure):
            raise result.kind(result.message)
        return result

    def release(self) -> None:
        if not self.closed and self._gpus is not None:
            self.run(None, lambda text: None)

    def _answer(self, progress: Callable[[str], None]) -> Any:
        try:
            while (message := self._pipe.recv())[0] == "progress":
                progress(message[1])
        except (EOFError, OSError):
            self.close()
            raise CouldNotRun(
                "The process that starts ranks died. Check that torch imports, and transformers if it is installed."
            ) from None
        except BaseException:
            self.close()
            raise
        return message[1]

    def close(self) -> None:
        if self.closed:
            return
        self._pipe.close()
        if self._gpus is not None:  # past its imports, it stops its ranks and reaps them
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(10)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._server.pid, signal.SIGKILL)
        self._server.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)


_own: OwnRanks | None = None


def outer_job() -> dict[str, int] | None:
    """This process's place in a torchrun or Slurm job of several ranks, if it is in one.

    A job of one rank, as a container under `srun -n1` has, is only a place to start our own ranks from.
    """
    if "MASTER_ADDR" in os.environ and {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys():
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    elif "SLURM_STEP_NUM_TASKS" in os.environ:  # under srun, and not merely in an allocation
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    else:
        return None
    if _whole_number(names[1]) <= 1:
        return None
    return dict(zip(("rank", "size", "local_rank"), map(_whole_number, names), strict=True))


def _whole_number(variable: str) -> int:
    try:
        return int(os.environ.get(variable, ""))
    except ValueError:
        raise InputError(
            f"{variable} is '{os.environ.get(variable, '')}', and a launcher sets it to a whole number. "
            "Correct it, or unset the launcher's variables."
        ) from None


@functools.cache
def _joined(rank: int, size: int, local_rank: int) -> Launcher:
    from gradsnap.launch.joined import JoinedRanks

    return JoinedRanks(rank, size, local_rank)


@contextlib.contextmanager
def launcher() -> Iterator[Launcher]:
    """Collective in a torchrun or Slurm job."""
    global _own
    if (place := outer_job()) is not None:
        yield _joined(**place)
        return
    if _own is None or _own.closed:
        _own = OwnRanks()
    own = _own
    try:
        yield own
    finally:
        own.release()
