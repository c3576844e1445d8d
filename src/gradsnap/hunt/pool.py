"""Make runs side by side, as many as fit, so that none changes another's result.

The first run is alone: it fills the caches, and shows how much a run needs. Later runs may still meet, over a fixed
port or a GPU's memory. So a run that had company and went wrong is made again alone, and only that result counts.
"""

import statistics
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from multiprocessing import connection
from typing import Any, Self

import psutil

from gradsnap.hunt.worker import Worker
from gradsnap.launch.capacity import free_memory, usable_cores

_LOOK_SECONDS = 0.25
_MEMORY_MARGIN = 2  # the next run may have more ranks than any so far
_PORTS = "If the command has a fixed port, let it take a free one, as torchrun --standalone does."


@dataclass
class _Job:
    key: Hashable
    call: Callable[[], Any]
    company: int = 0  # the most runs that were beside it
    is_repeat: bool = False


class Pool:
    def __init__(self, troubles: Callable[[Any], set[str]], on_note: Callable[[str], None]) -> None:
        """`troubles` names what went wrong in a call's result, and may be another run's doing."""
        self._troubles, self._on_note = troubles, on_note
        self._seen_alone: set[str] = set()
        self._running: dict[Worker, _Job] = {}
        self._idle: list[Worker] = []
        self._repeats: list[_Job] = []
        self._cores: list[float] = []  # how many each run kept busy
        self._memory = 0  # the most that a run took
        self._limit = 2**16

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        workers = [*self._running, *self._idle]
        for worker in workers:
            worker.interrupt()
        for worker in workers:
            worker.end()

    @property
    def unfinished(self) -> list[Any]:
        """The keys of the calls whose results are still to come."""
        return [job.key for job in (*self._running.values(), *self._repeats)]

    def has_room(self) -> bool:
        if not self.unfinished:
            return True
        if not self._cores or self._repeats or any(job.is_repeat for job in self._running.values()):
            return False
        fitting = min(self._limit, round(usable_cores() / max(1, statistics.mean(self._cores))))
        promised = sum(max(0, self._memory - worker.usage.memory) for worker in self._running)
        return len(self._running) < fitting and free_memory() - promised > _MEMORY_MARGIN * self._memory

    def start(self, key: Hashable, call: Callable[[], Any]) -> None:
        """`call` is pickled, and made in another process."""
        self._start(_Job(key, call))

    def _start(self, job: _Job) -> None:
        worker = self._idle.pop() if self._idle else Worker()
        self._running[worker] = job
        worker.start(job.call)
        for each in self._running.values():
            each.company = max(each.company, len(self._running) - 1)

    def wait(self) -> tuple[Any, Any]:
        """The key of the next call that ends, and what it returned or the error that it raised."""
        while True:
            if self._repeats and not self._running:
                self._start(self._repeats.pop(0))
            ready = connection.wait([worker.connection for worker in self._running], _LOOK_SECONDS)
            sockets = psutil.net_connections("tcp") if len(self._running) > 1 else []
            for worker in self._running:
                worker.look(sockets)
                self._memory = max(self._memory, worker.usage.memory)
            self._separate()
            for worker in [worker for worker in self._running if worker.connection in ready]:
                job, result = self._running[worker], worker.result()
                if isinstance(result, Exception):
                    self._stop(worker)
                else:
                    del self._running[worker]
                    self._idle.append(worker)
                if self._accepts(job, worker, self._troubles(result)):
                    return job.key, result

    def _accepts(self, job: _Job, worker: Worker, troubles: set[str]) -> bool:
        is_new = not troubles <= self._seen_alone
        if is_new and job.company and not job.is_repeat:
            self._repeat(job)
            return False
        self._seen_alone |= troubles
        if job.is_repeat and not is_new:
            self._lower_limit(
                (job.company + 1) // 2, f"One that failed to run beside others ran alone. {_PORTS}"
            )
        usage = worker.usage
        self._cores.append(sum(usage.cpu_seconds.values()) / (time.monotonic() - usage.started))
        return True

    def _separate(self) -> None:
        """Stop runs that have reached each other's ranks, or the newest one if memory is running out."""
        crossed = set()
        for caller in self._running:
            for server in self._running:
                if (caller.usage.calls - caller.usage.listens) & server.usage.listens:
                    crossed |= {caller, server}
        for worker in crossed:
            self._repeat(self._stop(worker))
        if crossed:
            self._lower_limit(1, f"Two runs used one port. {_PORTS}")
        if len(self._running) > 1 and free_memory() < self._memory / 2:
            self._repeat(self._stop(list(self._running)[-1]))
            self._lower_limit(len(self._running), "Memory ran short.")

    def _stop(self, worker: Worker) -> _Job:
        worker.end()
        return self._running.pop(worker)

    def _repeat(self, job: _Job) -> None:
        job.is_repeat = True
        self._repeats.append(job)

    def _lower_limit(self, limit: int, why: str) -> None:
        if limit < self._limit:
            self._limit = limit
            self._on_note(f"Runs now go {limit} at a time. {why}")
