"""A set of ranks, started and supervised by the server."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch.multiprocessing

from gradsnap.errors import CouldNotRun
from gradsnap.launch.protocol import Failure, Job, Ranks
from gradsnap.launch.rank import output_path, rank_main

# After one rank fails, how long the others get to fail too, before they count as stuck.
_GRACE_SECONDS = 2.0
_TAIL_LINES = 40


class Pool:
    def __init__(self, ranks: Ranks, caller: Connection, scratch: Path, start_method: str) -> None:
        self.ranks, self._caller, self.alive = ranks, caller, True
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(ranks.count)), strict=True)
        self._pipes = list(ours)
        arguments = (ranks, self._folder, list(theirs), [caller, *ours] if start_method == "fork" else [])
        started = torch.multiprocessing.start_processes(
            rank_main, arguments, ranks.count, join=False, start_method=start_method
        )
        self._processes = started.processes
        for pipe in theirs:
            pipe.close()

    def run(self, job: Job) -> Any:
        """Rank 0's result, or a `Failure`. Raises EOFError if the caller goes away."""
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # a dead rank shows below
                pipe.send(job)
        deadline = time.monotonic() + (job.timeout or float("inf"))
        outcomes: dict[int, Any] = {}
        died: list[int] = []
        while len(outcomes) < self.ranks.count and (left := deadline - time.monotonic()) > 0:
            waiting = [pipe for rank, pipe in enumerate(self._pipes) if rank not in outcomes]
            ready = wait([self._caller, *waiting], min(left, 1.0))
            if self._caller in ready:
                raise EOFError
            for pipe in waiting:
                rank = self._pipes.index(pipe)
                # A rank's own children can keep its pipe open after it dies.
                if pipe not in ready and (self._processes[rank].is_alive() or pipe.poll()):
                    continue
                try:
                    kind, value = pipe.recv() if pipe.poll() else ("died", None)
                except (EOFError, OSError):
                    kind, value = "died", None
                if kind == "progress":
                    self._caller.send((kind, value))
                    continue
                outcomes[rank] = self._death(rank) if kind == "died" else value
                if kind == "died":
                    died.append(rank)
                if isinstance(outcomes[rank], Failure):
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return self._conclude(job, outcomes, died)

    def _conclude(self, job: Job, outcomes: dict[int, Any], died: list[int]) -> Any:
        failures = {rank: outcome for rank, outcome in outcomes.items() if isinstance(outcome, Failure)}
        if len(outcomes) == self.ranks.count and not failures:
            return outcomes[0]
        if not failures:
            result = self._stacks(job, [rank for rank in range(self.ranks.count) if rank not in outcomes])
        else:
            # A death or the first error is the cause. The others only lost their peer.
            rank = (died or list(failures))[0]
            result = failures[rank]
            if not result.expected:
                result.message = f"Rank {rank} failed: {result.message}" + self._tail(
                    "Its output", "log", rank
                )
        if len(failures) < self.ranks.count or not all(failure.expected for failure in failures.values()):
            self.close()
        return result

    def _death(self, rank: int) -> Failure:
        self._processes[rank].join(5)
        code = self._processes[rank].exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        hint = " (out of memory?)" if code == -signal.SIGKILL else ""
        stack = self._tail("Its stack", "stack", rank)
        return Failure(CouldNotRun, f"it {how}{hint}.{stack}", expected=False)

    def _stacks(self, job: Job, stuck: list[int]) -> Failure:
        for rank in stuck:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.5)
        stacks = "".join(self._tail(f"Rank {rank} is at", "stack", rank, limit=200) for rank in stuck)
        return Failure(CouldNotRun, f"Timed out after {job.timeout:g} s (--timeout).{stacks}", expected=False)

    def _tail(self, title: str, kind: str, rank: int, limit: int = _TAIL_LINES) -> str:
        path = output_path(self._folder, rank, kind)
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        noise = ("[Gloo]", "Extension modules", "/multiprocessing/", "/gradsnap/launch/", "<frozen runpy>")
        lines = [line for line in lines if line.strip() and not any(text in line for text in noise)]
        return "\n".join([f"\n{title}:", *lines[-limit:]]) if lines else ""

    def close(self) -> None:
        self.alive = False
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        for pipe in self._pipes:
            pipe.close()
        shutil.rmtree(self._folder, ignore_errors=True)
