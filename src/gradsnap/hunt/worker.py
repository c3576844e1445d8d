"""A process that makes one call at a time, and what the processes that it starts are seen to use."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from gradsnap.errors import CouldNotRun, InputError

_MAIN = (
    "import sys; sys.path[:] = sys.argv[2:]; from gradsnap.hunt.worker import serve; serve(int(sys.argv[1]))"
)
_CLEAN_UP_SECONDS = 30


@dataclass
class Usage:
    started: float = field(default_factory=time.monotonic)
    cpu_seconds: dict[int, float] = field(default_factory=dict)  # by process
    memory: int = 0  # bytes, at the last look
    listens: set[int] = field(default_factory=set)  # ports, at the last look
    calls: set[int] = field(default_factory=set)  # the ports of servers that it is connected to


class Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            # In a session of its own, so that Ctrl-C reaches it once, through `interrupt`.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True,
            )  # fmt: skip
        self.usage = Usage()

    def start(self, call: Callable[[], Any]) -> None:
        self.usage = Usage()
        with contextlib.suppress(ConnectionError):  # `result` says that it has died
            self.connection.send(call)

    def result(self) -> Any:
        """What the call returned, or the error that it raised."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return CouldNotRun("The process that watched it was killed, perhaps for lack of memory.")

    def look(self, all_sockets: list[Any]) -> None:
        usage, processes = self.usage, []
        usage.memory = 0
        with contextlib.suppress(psutil.Error):
            processes = psutil.Process(self._process.pid).children(recursive=True)
            usage.memory = psutil.Process(self._process.pid).memory_info().rss
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                usage.cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                usage.memory += process.memory_info().rss
        sockets = [socket for socket in all_sockets if socket.pid in usage.cpu_seconds]
        usage.listens = {socket.laddr.port for socket in sockets if socket.status == psutil.CONN_LISTEN}
        usage.calls = {s.raddr.port for s in sockets if s.raddr and s.laddr.port not in usage.listens}

    def interrupt(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self.connection.close()

    def end(self) -> None:
        """Returns once it has stopped its command and cleaned up."""
        self.interrupt()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLEAN_UP_SECONDS)
        self._process.kill()
        self._process.wait()


def serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background job ignores
    threading.Thread(target=_interrupt_when_left, daemon=True).start()
    connection = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    try:
        while True:
            connection.send(_outcome(connection.recv()))
    finally:
        os._exit(0)  # tearing torch down takes a second, for nothing


def _interrupt_when_left() -> None:
    """The caller closes this pipe to stop the worker, and so does its death."""
    os.read(0, 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _outcome(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except (InputError, CouldNotRun) as error:
        return error
    except Exception as error:
        return CouldNotRun(f"gradsnap failed with {type(error).__name__}.", traceback.format_exc())
