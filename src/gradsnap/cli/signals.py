"""Make a cancelled CI job and a closed terminal clean up as Ctrl-C does."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        yield
    except _Stop as stop:
        stop.has_arrived = True
        sys.exit(stop.code)


def _stop(number: int, frame: object) -> None:
    raise _Stop(number)


class _Stop(SystemExit):
    """Python drops an exception that is raised in a finalizer, so one that is dropped sends its signal again."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self._number, self.has_arrived = number, False
        # A terminal and its shell each send one.
        self._on_hangup = signal.signal(signal.SIGHUP, signal.SIG_IGN)

    def __del__(self) -> None:
        if not self.has_arrived:
            signal.signal(signal.SIGHUP, self._on_hangup)
            timer = threading.Timer(0.05, os.kill, (os.getpid(), self._number))
            timer.daemon = True
            timer.start()
