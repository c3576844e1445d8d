"""Let a rank read a pipe that only the user's process holds."""

import contextlib
import os
import select
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from gradsnap.errors import InputError

_OWN_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/self/")
_POLL_SECONDS = 0.05


@contextlib.contextmanager
def readable_by_ranks(data: str | None) -> Iterator[str | None]:
    """A path at which another process can read `data`, once. `-` is standard input.

    Ranks inherit neither standard input nor /dev/fd/63. So those are passed on through a named pipe, only as
    fast as the rank reads: the source may be endless.
    """
    source = "/dev/stdin" if data == "-" else data
    if source is None or not (source.startswith(_OWN_DESCRIPTORS) or Path(source).is_fifo()):
        yield data
        return
    real = os.path.realpath(source)
    if os.path.isfile(real) and not real.startswith(_OWN_DESCRIPTORS):  # as in `< file`
        yield real
        return
    with _opened(source) as descriptor, tempfile.TemporaryDirectory(prefix="gradsnap-") as folder:
        relay, done = os.path.join(folder, Path(source).name), threading.Event()
        os.mkfifo(relay)
        thread = threading.Thread(target=_pass_on, args=(descriptor, relay, done), daemon=True)
        thread.start()
        try:
            yield relay
        except InputError as error:
            error.args = (str(error).replace(relay, source),)
            raise
        finally:
            done.set()
            thread.join()


@contextlib.contextmanager
def _opened(source: str) -> Iterator[int]:
    number = "0" if source == "/dev/stdin" else Path(source).name
    try:
        # Opening it anew fails if it is a socket, as under ssh, or belongs to another user.
        own = source.startswith(_OWN_DESCRIPTORS) and number.isdigit()
        descriptor = os.dup(int(number)) if own else os.open(source, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
    try:
        if os.isatty(descriptor):
            raise InputError(f"{source} is a terminal. Pipe the data in, or name a file.")
        yield descriptor
    finally:
        os.close(descriptor)


def _pass_on(source: int, relay: str, done: threading.Event) -> None:
    """Never blocks for long, so that a failed recording ends even if the source is silent."""

    def ready(descriptor: int, event: int) -> bool:
        poller = select.poll()
        poller.register(descriptor, event)
        while not done.is_set():
            if poller.poll(1000 * _POLL_SECONDS):
                return True
        return False

    target = None
    while target is None:
        if done.wait(_POLL_SECONDS):
            return
        with contextlib.suppress(OSError):  # until the rank opens its end
            target = os.open(relay, os.O_WRONLY | os.O_NONBLOCK)
    try:
        data = b""
        while data or (ready(source, select.POLLIN) and (data := os.read(source, 2**16))):
            if not ready(target, select.POLLOUT):
                return
            data = data[os.write(target, data) :]
    except BrokenPipeError:  # the rank has all that it needs
        pass
    finally:
        os.close(target)
