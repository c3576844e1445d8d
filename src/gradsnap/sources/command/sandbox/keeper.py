"""The process between gradsnap and a command. It starts the command under a guard, and ends it if gradsnap is killed.

It reads one line of JSON, and answers with one line once the command has started, or cannot, and one when it ends.
"""

import contextlib
import json
import os
import select
import signal
import stat
import sys
from typing import Any, NoReturn

from gradsnap.sources.command.sandbox import landlock, locks, namespace
from gradsnap.sources.command.sandbox.layout import Layout, read_layout
from gradsnap.sources.command.sandbox.libc import call
from gradsnap.sources.command.sandbox.shadow import Shadow

_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER
_LEAST_MEMORY_BYTES = 2**30  # Docker gives 64 MB of shared memory, which holds no checkpoint


def main() -> None:
    folder, words, environment, supervisor, sys.path[:] = json.loads(sys.stdin.readline())
    layout, listeners = read_layout(folder), []
    with contextlib.suppress(OSError):  # only Linux has this
        call("prctl", _ADOPT_ORPHANS, 1, 0, 0, 0)
    with contextlib.suppress(OSError):  # and not every file system can hold a socket
        listeners.append(locks.listen(layout))
    command, outcome = _start(layout, words, environment)
    try:
        _tell(outcome)
        while os.getppid() == supervisor:
            for listener in select.select(listeners, [], [], 0.02)[0]:
                locks.answer(listener, layout)
            with contextlib.suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] == command:
                        _tell({"code": os.waitstatus_to_exitcode(ended[1])})
    finally:
        from gradsnap.sources.command.sandbox.processes import end_processes

        end_processes(os.getpid(), folder)


def _tell(message: dict[str, Any]) -> None:
    print(json.dumps(message), flush=True)


def _start(layout: Layout, words: list[str], environment: dict[str, str]) -> tuple[int, dict[str, Any]]:
    """Try each guard, in a process of its own, for none can be undone. Returns that process, and how it went."""
    refusals: dict[str, str] = {}
    for guard, store in _attempts(layout):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            _become_command(layout, guard, store, words, environment, writer)
        os.close(writer)
        with open(reader) as pipe:
            failure = json.loads(pipe.read() or "{}")
        if "refused" not in failure:
            refusals.pop(guard, None)
            return child, {"guard": guard, "store": store, "refusals": refusals} | failure
        os.waitpid(child, 0)
        refusals.setdefault(guard, failure["refused"])
    return 0, {"guard": None, "refusals": refusals}


def _attempts(layout: Layout) -> list[tuple[str, str]]:
    """Each guard with each store that it may use, best first."""
    attempts = [(guard, layout.stores[0]) for guard in layout.guards]
    if layout.guards[0] == "namespace":
        attempts[1:1] = [("namespace", store) for store in layout.stores[1:]]
        if layout.memory_store in layout.stores[1:]:
            disk = os.statvfs(layout.memory_store)
            if disk.f_bavail * disk.f_frsize < _LEAST_MEMORY_BYTES:
                attempts.sort(key=lambda attempt: attempt[1] == layout.memory_store)
        # All files in such a folder have a group that a user namespace cannot map, so no overlay can change them.
        here = os.stat(".")
        if os.getuid() and here.st_mode & stat.S_ISGID and here.st_gid != os.getegid():
            attempts.sort(key=lambda attempt: attempt[0] == "namespace")
    return attempts


def _become_command(
    layout: Layout, guard: str, store: str, words: list[str], environment: dict[str, str], failures: int
) -> NoReturn:
    stage = "refused"
    try:
        # A session of its own, so that Ctrl-C reaches only gradsnap, and no script answers it with a checkpoint.
        os.setsid()
        os.environ.clear()
        os.environ.update(environment)
        if guard == "namespace":
            namespace.enter(layout, store, words)
        else:
            if guard == "landlock":
                landlock.restrict_writes(layout)
            Shadow(layout).move_in(nearby=True)
        stage = "cannot_start"
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execvp(words[0], words)
    except Exception as error:
        os.write(failures, json.dumps({stage: getattr(error, "strerror", None) or str(error)}).encode())
    finally:
        os._exit(127)
