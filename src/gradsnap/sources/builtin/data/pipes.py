"""Let a rank read a pipe that only the user's process holds."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gradsnap.errors import InputError

_OWN_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/self/")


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
    real, number = os.path.realpath(source), Path(source).name.replace("stdin", "0")
    if os.path.isfile(real) and not real.startswith(_OWN_DESCRIPTORS):  # as in `< file`
        yield real
        return
    try:
        # Opening it anew fails if it is a socket, as under ssh, or belongs to another user.
        own = source.startswith(_OWN_DESCRIPTORS) and number.isdigit()
        descriptor = os.dup(int(number)) if own else os.open(source, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
    with open(descriptor, "rb") as file, tempfile.TemporaryDirectory(prefix="gradsnap-") as folder:
        if file.isatty():
            raise InputError(f"{source} is a terminal. Pipe the data in, or name a file.")
        os.mkfifo(relay := os.path.join(folder, Path(source).name))
        with subprocess.Popen(["sh", "-c", 'exec cat > "$0"', relay], stdin=file) as copier:
            try:
                yield relay
            except InputError as error:
                raise InputError(str(error).replace(relay, source)) from None
            finally:
                copier.kill()
