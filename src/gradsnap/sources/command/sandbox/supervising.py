"""The sandbox as the supervisor sees it: start a command in it, stop that, and keep what may be kept."""

import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gradsnap.environment import cache_folder, package_version
from gradsnap.errors import CouldNotRun, require_choice
from gradsnap.golden.atomic import is_staging
from gradsnap.sources.command.sandbox import scratch
from gradsnap.sources.command.sandbox.keeping import Changes
from gradsnap.sources.command.sandbox.layout import (
    ALLOW_NAMESPACES,
    CHANGED_MARK,
    GUARD_MARK,
    GUARD_VARIABLE,
    GUARDS,
    NAMESPACE_MARK,
    NO_GUARD,
    SHARED_MEMORY,
    Layout,
)
from gradsnap.sources.command.sandbox.processes import end_processes, processes_of
from gradsnap.sources.command.sandbox.shadow import Shadow

_KEEPER = "import sys; sys.path.append(sys.argv[1]); from gradsnap.sources.command.sandbox.keeper import main; main()"
_FULL_BYTES = 2**16
_FULL_DISK_ERRORS = ("No space left on device", "Disk quota exceeded")


class Sandbox:
    """Holds what a command writes. A launch that resumes from another uses the same one."""

    def __init__(self, stores: list[Path], temporary_link: Path) -> None:
        self._stores, self._temporary_link = stores, temporary_link
        self._layout: Layout | None = None
        self._mark: tuple[os.stat_result, int] | None = None
        self._open_files: set[str] = set()
        self._changes: Changes | None = None

    def lay_out(
        self,
        folder: Path,
        changes: str,
    ) -> Layout:
        """For the launch in `folder`. Launches that make the same `changes` to a script share compiled code."""
        chosen = os.environ.get(GUARD_VARIABLE)
        guards = [require_choice(GUARD_VARIABLE, chosen, GUARDS)] if chosen else list(GUARDS[:2])
        compiled = cache_folder() / "compiled" / f"{package_version('gradsnap')}-{changes}"
        with contextlib.suppress(OSError):
            compiled.mkdir(parents=True, exist_ok=True)
        if not os.access(compiled, os.W_OK):
            (compiled := folder / "compiled" / changes).mkdir(parents=True)
        recording = str(folder.parent) if is_staging(folder.parent) else None
        stores = list(map(str, self._stores))
        memory = next((store for store in stores if os.path.dirname(store) == SHARED_MEMORY), None)
        temporary, is_first = os.path.realpath(tempfile.gettempdir()), self._layout is None
        link, compiled = str(self._temporary_link), compiled.resolve()
        self._layout = Layout(str(folder), stores, memory, temporary, link, str(compiled), recording, guards)
        self._layout.write()
        (folder / NAMESPACE_MARK).touch()
        if is_first:
            (shadow := Shadow(self._layout)).create()
            self._temporary_link.symlink_to(shadow.tree + temporary)
        if recording:
            (self._stores[0] / scratch.RECORDING_LINK).symlink_to(recording)
        return self._layout

    def note_end(self, folder: Path, open_files: set[str], trained: bool) -> dict[str, int]:
        """Returns the size of each file that was written in training."""
        self._open_files |= open_files
        if trained and self._mark is None and (mark := folder / CHANGED_MARK).is_symlink():
            self._mark = mark.lstat(), int(os.readlink(mark))
        assert self._layout is not None
        self._changes = Changes(self._layout, self._changed_at)
        return self._changes.written_in_training()

    def _changed_at(self, file: os.stat_result) -> int:
        if self._mark is None:  # training that gradsnap did not see may have begun at any time
            return 0
        mark, by_this_clock = self._mark
        return mark.st_ctime_ns if mark.st_dev == file.st_dev else by_this_clock

    def finish(self) -> None:
        """Keep what may be kept, and drop the rest."""
        changes, self._changes = self._changes, None
        if changes is not None:
            changes.keep(self._open_files)
            for store in self._stores:  # now, for other launches may start before this one is closed
                for name in ("layers", "shadow"):
                    scratch.remove(store / name)


@contextlib.contextmanager
def open_sandbox() -> Iterator[Sandbox]:
    scratch.remove_abandoned()
    with contextlib.ExitStack() as stack:
        stores = [stack.enter_context(scratch.scratch_folder(scratch.scratch_parent()))]
        for parent in scratch.local_parents():
            with contextlib.suppress(OSError):
                stores.append(stack.enter_context(scratch.scratch_folder(parent)))
        sandbox = Sandbox(stores, stores[:2][-1] / "t")
        stack.callback(sandbox.finish)
        yield sandbox


class Guarded:
    """A command that runs in a sandbox. It prints to the file `output` in the launch's folder."""

    def __init__(
        self, layout: Layout, words: list[str], cwd: str | None, environment: dict[str, str]
    ) -> None:
        self._layout = layout
        self.code: int | None = None  # as of the last `poll`
        keeper = [sys.executable, "-I", "-S", "-c", _KEEPER, str(Path(__file__).parents[4])]
        with open(f"{layout.folder}/output", "ab") as output:
            try:
                self._keeper = subprocess.Popen(
                    keeper, bufsize=0, cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=output,
                    start_new_session=True,
                )  # fmt: skip
            except OSError as error:
                raise CouldNotRun(
                    f"Cannot start the command in its folder: {error.strerror}.", f"folder: {cwd}"
                ) from None
        try:
            self._start(words, environment)
        except BaseException:
            self.stop()
            raise

    def _start(self, words: list[str], environment: dict[str, str]) -> None:
        assert self._keeper.stdin is not None and self._keeper.stdout is not None
        self._answers = self._keeper.stdout
        paths = [os.path.abspath(entry) for entry in sys.path]
        with open(self._keeper.stdin.fileno(), "w", closefd=False) as request:
            print(json.dumps([self._layout.folder, words, environment, os.getpid(), paths]), file=request)
        if not (line := self._answers.readline()):
            output = Path(self._layout.folder, "output").read_text(errors="replace")
            raise CouldNotRun("gradsnap failed to start the command.", output)
        outcome = json.loads(line)
        self.refusals: dict[str, str] = outcome["refusals"]  # why stronger guards are not in force
        if outcome["guard"] is None:
            reasons = "; ".join(f"{guard}: {reason}" for guard, reason in self.refusals.items())
            if any(error in reasons for error in _FULL_DISK_ERRORS):
                raise CouldNotRun(full_disk(Path(self._layout.stores[0]).parent))
            if len(self._layout.guards) == 1:
                raise CouldNotRun(f"This machine refuses that guard ({reasons}). Unset {GUARD_VARIABLE}.")
            raise CouldNotRun(f"{NO_GUARD} ({reasons})")
        if "cannot_start" in outcome:
            raise CouldNotRun(
                f"Cannot start the command: {outcome['cannot_start']}. Check it.", f"program: {words[0]}"
            )
        self._first_guard, self._store = outcome["guard"], outcome["store"]

    def guard(self) -> str:
        """The weakest that any of its processes has run under."""
        seen = [guard for guard in GUARDS if os.path.exists(f"{self._layout.folder}/{GUARD_MARK}{guard}")]
        return max([self._first_guard, *seen], key=GUARDS.index)

    def poll(self) -> int | None:
        if self.code is None and select.select([self._answers], [], [], 0)[0]:
            line = self._answers.readline()
            self.code = json.loads(line)["code"] if line else self._keeper.wait()
        return self.code

    def is_running(self) -> bool:
        """Whether any of its processes is."""
        return bool(processes_of(self._keeper.pid, self._layout.folder))

    def stop(self) -> set[str]:
        """Returns the files that it was writing."""
        open_files = end_processes(self._keeper.pid, self._layout.folder)
        with self._keeper:  # which closes its pipes, and waits
            self._keeper.kill()
        return open_files

    def own_fault(self, output: str) -> str | None:
        """Why the command failed, if that is the sandbox's doing for certain."""
        if os.path.exists(f"{self._layout.folder}/{GUARD_MARK}none"):
            return f"A process of the command was started from outside its sandbox. {NO_GUARD}"
        folders = (self._layout.folder, self._store, self._layout.stores[0], self._layout.compiled)
        fullest = min((Path(folder).parent for folder in folders), key=free_bytes)
        if free_bytes(fullest) < _FULL_BYTES or any(error in output for error in _FULL_DISK_ERRORS):
            return full_disk(fullest)
        return None

    def advice(self, output: str) -> str:
        """What to try if the command's `output` shows an error that the guard may have caused."""
        if self.guard() == "namespace":
            if "Read-only file system" in output or "Value too large for defined data type" in output:
                return (
                    " It may have written where gradsnap's overlay cannot, such as to a file of another user or group. "
                    f"Give it a new output folder, or set {GUARD_VARIABLE}=landlock."
                )
        elif self.guard() == "landlock" and (
            "Permission denied" in output or "unable to open" in output.lower()
        ):
            return (
                " gradsnap may have refused a write: under Landlock, a shell or a compiled library can write only to "
                "new files, by a relative path or under $TMPDIR. Give the command such a path for its output, or "
                f"{ALLOW_NAMESPACES}."
            )
        return ""


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def full_disk(folder: Path) -> str:
    elsewhere = "set XDG_CACHE_HOME to a folder" if not is_staging(folder) else "record to a folder"
    return (
        f"The disk that holds gradsnap's scratch files, in {folder}, is full. All that the command writes goes to "
        f"scratch files. Free some space there, or {elsewhere} on a larger local disk."
    )


def describe_guard() -> tuple[bool, str]:
    """Whether commands can be watched on this machine, and under which guard."""
    try:
        with open_sandbox() as sandbox, scratch.scratch_folder(scratch.scratch_parent()) as folder:
            command = Guarded(sandbox.lay_out(folder, "none"), ["true"], None, dict(os.environ))
            command.stop()
            return True, f"{command.guard()} guard" + "".join(
                f" (no {name}: {why})" for name, why in command.refusals.items()
            )
    except CouldNotRun as error:
        return False, str(error)
