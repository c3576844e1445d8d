"""Find and end all that a command started."""

import contextlib
import os
import signal
import time

import psutil

from gradsnap.sources.command.channel import VARIABLE


def processes_of(keeper: int, folder: str) -> list[psutil.Process]:
    """The keeper adopts orphans. A rank that a server started is not below it, but has the launch's environment."""
    found = []
    with contextlib.suppress(psutil.Error):
        found += psutil.Process(keeper).children(recursive=True)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(VARIABLE) == folder:
                found += [process, *process.children(recursive=True)]
    return [process for process in dict.fromkeys(found) if _is_alive(process)]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def end_processes(keeper: int, folder: str) -> set[str]:
    """Returns the files that they were writing.

    All are frozen first, so that none reacts to another's end by saving, restarting or going on.
    """
    unfinished: set[str] = set()
    for _ in range(200):
        if not (processes := processes_of(keeper, folder)):
            break
        _send(processes, signal.SIGSTOP)
        for process in processes:
            unfinished.update(_open_for_writing(process.pid))
        _send(processes, signal.SIGKILL)
        time.sleep(0.02)
    return unfinished


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _open_for_writing(process: int) -> list[str]:
    """psutil leaves out the files that exist only in the process's own namespace."""
    paths = []
    with contextlib.suppress(OSError):
        for link in list(os.scandir(f"/proc/{process}/fd")):
            with contextlib.suppress(OSError):
                if link.stat(follow_symlinks=False).st_mode & 0o200:
                    paths.append(os.readlink(link))
    return paths
