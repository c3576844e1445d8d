"""Make a command's launches before they are needed, as many at a time as fit.

They may meet all the same, over a fixed port or a GPU's memory. So once one that had company goes wrong, all that are
running are dropped, and each is made alone.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradsnap.golden.manifest import Manifest
from gradsnap.observe.plan import Plan
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.supervisor import Launch, launch


@dataclass(eq=False)
class _Job:
    plan: Plan
    launch: Launch | None = None
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    had_company: bool = False
    is_done: bool = False

    def drop(self) -> None:
        self.stack.close()
        self.launch, self.had_company, self.is_done = None, False, False


class SideBySide:
    def __init__(
        self, command: Command, parent: Path, timeout: float, room: int, progress: Callable[[str], None]
    ) -> None:
        """`room` is how many may run at once."""
        self._command, self._parent, self._timeout = command, parent, timeout
        self._room, self._progress = room, progress
        self._jobs: list[_Job] = []
        self._golden: Manifest | None = None

    def close(self) -> None:
        self.forget(lambda plan: True)

    def expect(self, plan: Plan) -> None:
        """Start it as soon as there is room."""
        if all(job.plan != plan for job in self._jobs):
            self._jobs.append(_Job(plan))
        self._fill()

    def forget(self, is_stale: Callable[[Plan], bool]) -> None:
        for job in [job for job in self._jobs if is_stale(job.plan)]:
            self._jobs.remove(job)
            job.drop()

    def give(self, golden: Manifest) -> None:
        """Launches wait for this before their first step."""
        self._golden = golden
        for _, running in self._running():
            running.give(golden)

    def keep_alive(self) -> None:
        for _, running in self._running():
            running.keep_alive()

    @contextlib.contextmanager
    def finished(self, plan: Plan) -> Iterator[Launch]:
        """A launch with this plan, which has made its steps or has a problem."""
        wanted = next((job for job in self._jobs if job.plan == plan), None) or _Job(plan)
        self._jobs = [wanted, *(job for job in self._jobs if job is not wanted)]
        while not wanted.is_done:
            self._fill()
            self._look(wanted)
        assert wanted.launch is not None
        self._fill()
        self._jobs.remove(wanted)
        with wanted.stack:
            yield wanted.launch

    def _running(self) -> list[tuple[_Job, Launch]]:
        return [(job, job.launch) for job in self._jobs if job.launch is not None and not job.is_done]

    def _fill(self) -> None:
        waiting = [job for job in self._jobs if job.launch is None]
        for job in waiting[: max(0, self._room - len(self._running()))]:
            plan = replace(job.plan, shares_cores=self._room > 1)
            job.launch = job.stack.enter_context(launch(self._command, plan, self._parent, self._timeout))
            if self._golden is not None:
                job.launch.give(self._golden)
        for job, _ in self._running():
            job.had_company |= len(self._running()) > 1

    def _look(self, wanted: _Job) -> None:
        for job, running in self._running():
            # Of a run with other seeds, only the start is looked at.
            if not running.poll(job.plan.reseeds, self._progress if job is wanted else None):
                continue
            if running.problem is not None and job.had_company:
                self._progress("Launches now go one at a time, for one went wrong beside others")
                self._room = 1
                for other, _ in self._running():
                    other.drop()
                return
            running.stop()
            job.is_done = True
