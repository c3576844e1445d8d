"""Start a command under watch, wait for its steps, and stop all that it started. Imports no torch."""

import contextlib
import errno
import functools
import itertools
import os
import pickle
import re
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import DETAILED_STEPS
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.plan import Plan
from gradsnap.sources.command.channel import (
    FIRST_STEP,
    MANIFEST,
    PLAN,
    VARIABLE,
    Event,
    read_events,
    write_plan,
)
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.remote import offline_variables
from gradsnap.sources.command.sandbox.scratch import scratch_folder
from gradsnap.sources.command.sandbox.scratch import scratch_parent as scratch_parent
from gradsnap.sources.command.sandbox.supervising import Guarded, Sandbox, free_bytes, full_disk, open_sandbox

_TAIL_LINES = 30
_TAIL_BYTES = 2**16
_PROGRESS_SECONDS = 10


class Launch:
    def __init__(self, command: Command, plan: Plan, folder: Path, timeout: float, sandbox: Sandbox) -> None:
        self.folder, self._plan, self._timeout, self.sandbox = folder, plan, timeout, sandbox
        self.problem: str | None = None  # why it did not make all its steps
        self.output = ""  # the end of what it printed, if it has a problem. It may hold secrets
        self.written: dict[str, int] = {}  # once it has stopped, the size of each file written in training
        self.crashed, self._stopped, self.first_step = False, False, 1
        self.restarted = False
        self.ended_early = False  # by itself and without an error, after at least one step
        self._deadline, self._shown = time.monotonic() + timeout, 0
        self._made_at: dict[int, float] = {}  # when each step was seen
        self._told_at = time.monotonic()
        self._events: list[Event] | None = None  # once it has stopped
        self._read = functools.cache(Event.read)
        changes = ("dropout" if plan.dropout else "no-dropout") + ("-fp32" if plan.full_precision else "")
        layout = sandbox.lay_out(folder, changes)
        self._process = Guarded(layout, command.words, command.folder, self._environment())
        self.guard = self._process.guard()  # what keeps it from the user's files

    def _environment(self) -> dict[str, str]:
        site = self.folder / "site"
        site.mkdir()
        shutil.copyfile(Path(__file__).with_name("sitecustomize.py"), site / "sitecustomize.py")
        ours = offline_variables(self.folder) | {VARIABLE: str(self.folder)}
        ours |= {"PYTHONPATH": os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))}
        if self._plan.full_precision:  # of cuBLAS and cuDNN, and of hand-written Triton kernels
            ours |= {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}
        if self._plan.shares_cores:  # or each launch's idle threads spin on every core
            ours["OMP_WAIT_POLICY"] = os.environ.get("OMP_WAIT_POLICY", "PASSIVE")
        return {**os.environ, "PYTHONUNBUFFERED": "1", **ours}

    def give(self, golden: Manifest) -> None:
        """Ranks wait for this before their first step, so the golden may still be written while they start."""
        self._leave(MANIFEST, pickle.dumps(golden))

    def start_at(self, step: int) -> None:
        self.first_step = step
        self._leave(FIRST_STEP, str(step).encode())

    def _leave(self, name: str, content: bytes) -> None:
        (self.folder / "partial").write_bytes(content)
        (self.folder / "partial").rename(self.folder / name)
        self._deadline = time.monotonic() + self._timeout

    def keep_alive(self) -> None:
        (self.folder / PLAN).touch()
        self._show_output()
        time.sleep(0.03)

    def wait(self, for_start: bool = False, progress: Callable[[str], None] | None = None) -> None:
        """Until every rank has made the last step, or none will, and then stop it. Or only until all have started."""
        while not self.poll(for_start, progress):
            pass

    def poll(self, for_start: bool, progress: Callable[[str], None] | None) -> bool:
        """One turn of `wait`, which pauses briefly. Returns whether the wait is over."""
        if self._stopped:
            return True
        ended = self._has_ended()  # before looking, so that its last steps are seen
        events = read_events(self.folder)
        refusals = [event for event in events if event.step < 0]
        starts = Counter(event.rank for event in events if event.step == 0)
        if restarted := [rank for rank, count in starts.items() if count > 1]:
            self.problem = (
                f"Rank {restarted[0]} began to train twice, as when a launcher restarts it after a crash. Mend "
                "the crash, which --max-restarts 0 shows."
            )
            self.output, self.restarted = self._tail(), True
        elif for_start and 0 in self._finished():
            return True
        elif self.steps_made() == self._plan.steps:
            pass
        elif refusals:
            self.problem, self.output = refusals[0].read()
        elif ended or time.monotonic() > self._deadline:
            self.problem, self.output = self._explain(ended), self._tail()
            self.crashed = bool(self._process.code)
            self.ended_early = ended and not self.crashed and self.steps_made() >= self.first_step
        else:
            self._note_progress(progress)
            self.keep_alive()
            return False
        if self.problem is not None:
            if fault := self._process.own_fault(self.problem + self.output):
                self.problem, self.crashed, self.ended_early = fault, False, False
            elif self.crashed:
                self.problem += self._process.advice(self.output)
        self.stop()
        self._show_output()
        return True

    def _note_progress(self, progress: Callable[[str], None] | None) -> None:
        """Each step after the first few has the whole timeout again."""
        made, now = self.steps_made(), time.monotonic()
        if made < self.first_step or made in self._made_at:
            return
        self._made_at[made] = now
        if made >= DETAILED_STEPS:
            self._deadline = max(self._deadline, now + self._timeout)
        first, then = next(iter(self._made_at.items()))
        if progress is not None and made > first and now - self._told_at > _PROGRESS_SECONDS:
            left, self._told_at = (now - then) / (made - first) * (self._plan.steps - made), now
            progress(f"  step {made} of {self._plan.steps}, about {left:.0f} s left in this launch")

    def _finished(self) -> set[int]:
        """The steps that every rank has made."""
        events = self._listed()
        world = max((event.world for event in events), default=1)
        ranks = Counter(step for step, _ in {(event.step, event.rank) for event in events})
        return {step for step, count in ranks.items() if count >= world}

    def steps_made(self) -> int:
        """The number of the last one. After a restart none counts, since two runs' records are mixed."""
        finished = set() if self.restarted else self._finished()
        return next(step for step in itertools.count(self.first_step) if step not in finished) - 1

    def records(self, step: int) -> list[Any]:
        """Each rank's, in order. Step 0's are of the start."""
        return [self._read(event) for event in self._listed() if event.step == step]

    def _listed(self) -> list[Event]:
        if not self._stopped or self._events is None:
            self._events = read_events(self.folder)
        return self._events

    def steps(self) -> dict[int, list[Any]]:
        """Each rank's records, for each step that all have made."""
        return {step: self.records(step) for step in range(self.first_step, self.steps_made() + 1)}

    def _has_ended(self) -> bool:
        """A script may start its training in the background, and leave."""
        code = self._process.poll()
        return code is not None and (code != 0 or not self._process.is_running())

    def _explain(self, ended: bool) -> str:
        made, code, wanted = self.steps_made(), self._process.code, self._plan.steps
        started = any(event.step == 0 for event in read_events(self.folder))
        progress = f"after {made} of {wanted} optimizer steps" if made else "and never stepped an optimizer"
        if not started and (foreign := self.folder / "foreign-python").exists():
            return f"The command runs {foreign.read_text()}, which cannot import gradsnap. Install gradsnap in it."
        if not ended:
            return (
                f"The command hangs, or is slow: it timed out at {self._timeout:g} s (--timeout), {progress}."
            )
        if code:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            is_relaunch = self._plan.feed or self._plan.by_hand or self._plan.resumes  # it has started before
            return f"The command crashed{'' if started or is_relaunch else ' at start-up'}: it {how}, {progress}."
        if not (self.folder / "python-started").exists():
            return (
                "The command ended, and started no Python that gradsnap could watch. It must not use python -I or -E, "
                "a container or a batch queue: run snap inside those."
            )
        if self._plan.resumes:
            return f"The command ended {progress}. Let it train to the golden's last step."
        if made:
            return f"The command ended early, {progress}. Let it train for longer, or record with --steps {made}."
        return "The command ended, and never stepped an optimizer on every rank. Let it train."

    def _tail(self) -> str:
        with (self.folder / "output").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
        # A launcher's own report of a failure is long, and comes after the rank's traceback.
        own = next(
            (at for at, line in enumerate(lines) if "elastic/multiprocessing/api.py" in line), len(lines)
        )
        shown = lines[:own][-_TAIL_LINES:]
        if own < len(lines):
            shown += ["...", *lines[own:][-8:]]
        return "\n".join(["The end of its output:", *shown]) if lines else ""

    def _show_output(self) -> None:
        if os.environ.get("GRADSNAP_VERBOSE"):
            with (self.folder / "output").open("rb") as file:
                file.seek(self._shown)
                print(file.read().decode(errors="replace"), end="", file=sys.stderr, flush=True)
                self._shown = file.tell()

    def stop(self) -> None:
        if self._stopped:
            return
        open_files = self._process.stop()
        self._stopped, self.guard, self._events = True, self._process.guard(), None
        trained = any(event.step == 0 for event in read_events(self.folder))
        self.written = self.sandbox.note_end(self.folder, open_files, trained)
        if not self._plan.saves:  # or the launch that resumes needs its files
            self.sandbox.finish()


def is_rejection(problem: str, output: str) -> bool:
    """Whether the script itself ended with an error before it began to train, and gradsnap is not suspected."""
    frames = re.findall(r'File "([^"]+)", line', output.partition("\n...\n")[0])
    if frames and Path(frames[-1]).is_relative_to(Path(__file__).parents[2]):
        return False
    return bool(re.match(r"The command crashed at start-up: it exited with code \d+, [^.]*\.(\n|$)", problem))


@contextlib.contextmanager
def launch(
    command: Command, plan: Plan, parent: Path, timeout: float, after: Launch | None = None
) -> Iterator[Launch]:
    """The command is running on entry. `parent` must be a folder that all its ranks can reach.

    It sees the files as the launch `after` left them, if that one's plan `saves`.
    """
    try:
        with contextlib.ExitStack() as stack:
            sandbox = after.sandbox if after else stack.enter_context(open_sandbox())
            folder = stack.enter_context(scratch_folder(parent))
            write_plan(plan, folder)
            running = Launch(command, plan, folder, timeout, sandbox)
            stack.callback(running.stop)
            yield running
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise CouldNotRun(full_disk(min(parent, scratch_parent(), key=free_bytes))) from None
