"""Make a lock in the sandbox exclude processes outside it, and the reverse.

The script locks its private copy of a file. So each lock is first taken on the real file, which the keeper opens.
"""

import _thread
import contextlib
import fcntl
import os
import posix
import stat
import time
from _io import FileIO
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from gradsnap.sources.command.patching import wrap
from gradsnap.sources.command.sandbox.layout import CHANGED_MARK, LOCK_SOCKET, Layout

if TYPE_CHECKING:
    import socket

MADE_FOLDERS = "folders-made-for-locks"  # a file in the first store


@contextlib.contextmanager
def _socket_path(layout: Layout) -> Iterator[str]:
    """A short one, however long the folder's is."""
    folder = posix.open(layout.folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{LOCK_SOCKET}"
    finally:
        os.close(folder)


def listen(layout: Layout) -> "socket.socket":
    import socket

    with _socket_path(layout) as path:
        return socket.create_server(path, family=socket.AF_UNIX)


def answer(listener: "socket.socket", layout: Layout) -> None:
    """Send a process the real file that it names. Only a lock file is created, and it stays empty."""
    import socket

    with contextlib.suppress(OSError), listener.accept()[0] as client:
        client.settimeout(5)
        path = os.fsdecode(client.recv(8192))
        name = os.path.basename(path).lower()
        is_lock = name.endswith(("lock", ".lck")) or name.startswith(("lock", ".lock"))
        if is_lock and not os.path.lexists(path) and not layout.is_temporary(os.path.dirname(path)):
            if not os.path.lexists(f"{layout.folder}/{CHANGED_MARK}"):
                _make_folder(os.path.dirname(path), layout)
            os.close(os.open(path, os.O_CREAT, 0o666))
        writable = os.path.isfile(path) and os.access(path, os.W_OK)  # as lockf and NFS require
        real = os.open(path, (os.O_RDWR if writable else os.O_RDONLY) | os.O_NONBLOCK)
        try:
            socket.send_fds(client, [b"."], [real])
        finally:
            os.close(real)


def _make_folder(folder: str, layout: Layout) -> None:
    if not os.path.lexists(folder):
        _make_folder(os.path.dirname(folder), layout)
        os.makedirs(folder, exist_ok=True)
        with open(f"{layout.stores[0]}/{MADE_FOLDERS}", "ab") as file:
            file.write(os.fsencode(folder) + b"\0")


class RealLocks:
    def __init__(self, layout: Layout, path_of: Callable[[str], str]) -> None:
        self._layout, self._path_of = layout, path_of
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        # From the script's descriptor and inode to the real file's.
        self._held: dict[tuple[int, int], int] = {}
        self._mutex, self._polling = _thread.RLock(), False

    def install(self) -> None:
        self._flock = fcntl.flock
        for name in ("flock", "lockf"):
            wrap(fcntl, name, self._lock)

    def _lock(self, call: Any, file: Any, *args: Any) -> None:
        descriptor = file if isinstance(file, int) else file.fileno()
        key = descriptor, os.fstat(descriptor).st_ino
        self._release_unlocked()
        with self._mutex:
            real = self._held.pop(key, None)
        if real is None and args[0] != fcntl.LOCK_UN:
            real = self._open_real(descriptor)
        try:
            if real is not None:
                call(real, *args)
            call(file, *args)
        finally:
            with self._mutex:
                if real is not None:
                    self._held[key] = real
                self._release_unlocked()
                if self._held and not self._polling:
                    self._polling = True
                    _thread.start_new_thread(self._poll, ())

    def _open_real(self, descriptor: int) -> int | None:
        import socket

        real, own = None, os.fstat(descriptor)
        if not (stat.S_ISREG(own.st_mode) or stat.S_ISDIR(own.st_mode)):
            return None
        with contextlib.suppress(OSError, IndexError), socket.socket(socket.AF_UNIX) as keeper:
            path = self._path_of(posix.readlink(f"/proc/self/fd/{descriptor}"))
            try:
                with _socket_path(self._layout) as address:
                    keeper.connect(address)
            except OSError:  # it is on another machine
                real = posix.open(path, os.O_RDONLY)
            else:
                keeper.sendall(os.fsencode(path))
                real = socket.recv_fds(keeper, 1, 1)[1][0]
                os.set_inheritable(real, False)
        if real is not None and os.path.samestat(os.fstat(real), own):
            os.close(real)
            return None
        return real

    def _poll(self) -> None:
        """A script also unlocks a file by closing it, which no hook shows."""
        while True:
            time.sleep(0.02)
            with self._mutex:
                self._release_unlocked()
                if not self._held:
                    self._polling = False
                    return

    def _release_unlocked(self) -> None:
        with self._mutex:
            for key in [key for key in self._held if not _is_locked(*key)]:
                self._flock(real := self._held.pop(key), fcntl.LOCK_UN)  # a forked child may have it open too
                os.close(real)


def _is_locked(descriptor: int, inode: int) -> bool:
    try:
        with FileIO(f"/proc/self/fdinfo/{descriptor}") as file:
            return b"lock:" in file.readall() and os.fstat(descriptor).st_ino == inode
    except OSError:
        return False
