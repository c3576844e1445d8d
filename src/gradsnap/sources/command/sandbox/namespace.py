"""Move this process into a mount namespace where an overlay covers every writable file system.

The new root is built mount by mount, so a real folder is writable in it only if it is bound there on purpose.
Each overlay's changes are in `layers/*/upper` of a store, beside a link named `real` to the folder that it covers.
"""

import contextlib
import os
import re
import stat
import zlib
from collections.abc import Iterator

from gradsnap.sources.command.sandbox.layout import (
    KERNEL_FOLDERS,
    NAMESPACE_MARK,
    SHARED_MEMORY,
    Layout,
    is_under,
)
from gradsnap.sources.command.sandbox.libc import call
from gradsnap.sources.command.sandbox.shadow import copy_file, nearby_folders

# From linux/sched.h and linux/mount.h.
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 32, 0x1000, 0x2000, 0x4000, 0x40000
_LOCKED_FLAGS = 2 | 4 | 8  # nosuid, nodev and noexec, which a remount must repeat
# With privileges, and without. Unless it is volatile, an overlay syncs its whole disk when it is unmounted.
_OPTIONS = ("volatile,index=off,metacopy=off,redirect_dir=on", "volatile,index=off,userxattr")
_MOST_COPIED_BYTES = 2**22  # for each folder that cannot be a lower layer


def enter(layout: Layout, store: str, words: list[str]) -> None:
    """Raises OSError if that is refused, or if `store` cannot hold an overlay's changes."""
    here = os.getcwd()
    # Looking at these paths also mounts those that are mounted on demand, which cannot happen later.
    named = re.findall(r"[^\s=:,;'\"]*/[^\s=:,;'\"]*", " ".join([*words, *os.environ.values()]))
    likely = {os.path.realpath(path) for path in (here, layout.temporary, "/var/tmp", *named)}
    if os.getuid():
        likely.update(nearby_folders(here))
    privileged = _unshare()
    _mount(None, "/", _RECURSIVE | _PRIVATE)
    root = _Root(layout, store, _OPTIONS if privileged else _OPTIONS[1:], likely)
    root.build(here)
    os.chdir(root.path)
    _mount(".", "/", _MOVE)
    os.chroot(".")
    os.chdir(here)


def _unshare() -> bool:
    """Returns whether it needed no user namespace."""
    with contextlib.suppress(PermissionError):
        call("unshare", _NEW_MOUNTS)
        return True
    # Only a process that stays outside may map more ids than its own, as root needs to.
    process, (wait, go) = os.getpid(), os.pipe()
    if not (mapper := os.fork()):
        try:
            os.close(go)
            os.read(wait, 1)
            _map_ids(process)
            os._exit(0)
        finally:
            os._exit(1)
    try:
        call("unshare", _NEW_USERS | _NEW_MOUNTS)
    finally:
        os.close(go)
        status = os.waitpid(mapper, 0)[1]
    if status:
        raise OSError("the user's id cannot be mapped")
    return False


def _map_ids(process: int) -> None:
    """Each id stays what it is."""

    def write(name: str, text: str) -> None:
        with open(f"/proc/{process}/{name}", "w") as file:
            file.write(text)

    write("setgroups", "deny")
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        with open(f"/proc/self/{name}") as file:
            every = "".join(f"{first} {first} {count}\n" for first, _, count in map(str.split, file))
        try:
            write(name, every)
        except PermissionError:
            write(name, f"{own} {own} 1")


def _mount(source: str | None, target: str, flags: int) -> None:
    call("mount", source, target, None, flags, None)


def _mount_points() -> set[str]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as file:
        return {re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), line.split(" ")[4]) for line in file}


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _sockets_and_pipes(folders: set[str]) -> Iterator[str]:
    """In these folders, and beside any socket in use, which may have been renamed since it was bound."""
    with contextlib.suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as file:
        folders = folders | {os.path.dirname(path) for path in re.findall(r"\d (/.*)", file.read())}
    for folder in set(map(os.path.realpath, folders)):
        if not any(is_under(folder, kernel) for kernel in KERNEL_FOLDERS) or is_under(folder, SHARED_MEMORY):
            for entry in _entries(folder):
                if not (entry.is_symlink() or entry.is_file() or entry.is_dir()):
                    yield entry.path


class _Root:
    def __init__(self, layout: Layout, store: str, options: tuple[str, ...], likely: set[str]) -> None:
        """The command is `likely` to write to those paths."""
        self._layout, self._store, self._options, self._likely = layout, store, options, likely
        self._mounts = _mount_points()
        self.path = _new_folder(store)

    def build(self, here: str) -> None:
        layout = self._layout
        self._cover("/")
        for needed in (here, layout.temporary):
            if os.access(needed, os.W_OK) and not os.access(self.path + needed, os.W_OK):
                raise OSError(f"no overlay can cover {needed}")
        for path in _sockets_and_pipes({here, layout.temporary}):  # through an overlay, they lead nowhere
            with contextlib.suppress(OSError):
                self._bind(path)
        for store in layout.stores:  # to look at its own upper layer through an overlay is an error
            _mount(_new_folder(self._store), self.path + store, _BIND)
        if layout.recording:  # an overlay may not show files that appear later
            self._bind(layout.recording, read_only=True)
        self._bind(layout.folder)
        self._bind(os.path.dirname(layout.compiled))
        _mount(os.devnull, f"{self.path}{layout.folder}/{NAMESPACE_MARK}", _BIND)

    def _bind(self, path: str, read_only: bool = False) -> None:
        _mount(path, self.path + path, _BIND | _RECURSIVE)
        if read_only:
            flags = os.statvfs(path).f_flag & _LOCKED_FLAGS
            _mount(None, self.path + path, _REMOUNT | _BIND | _READ_ONLY | flags)

    def _cover(self, path: str) -> None:
        """Show `path` and all beneath it in the new root, in such a way that no write reaches it."""
        if not os.path.exists(path) or not os.path.exists(self.path + path):
            return  # out of this user's reach, or hidden by a later mount
        beneath = {mount for mount in self._mounts if mount != path and is_under(mount, path)}
        nearest = {
            mount for mount in beneath if not any(is_under(mount, other) for other in beneath - {mount})
        }
        if path in KERNEL_FOLDERS:
            self._bind(path)
            nearest = {os.path.realpath(SHARED_MEMORY)} if path == "/dev" else set()
        elif not os.path.isdir(path) or os.statvfs(path).f_flag & os.ST_RDONLY:
            self._bind(path, read_only=True)
        elif not self._overlay(path, path):
            if beneath or path == SHARED_MEMORY:
                nearest = self._cover_by_parts(path, beneath)
            else:
                self._bind(path, read_only=True)
        for each in sorted(nearest):
            self._cover(each)

    def _cover_by_parts(self, path: str, mounts: set[str]) -> set[str]:
        """Without privileges, a folder with mounts beneath it cannot be a lower layer, so an imitation of it is.

        That holds its links and small files. Returns the other entries, which are still to be covered.
        """
        lower, room, rest = _new_folder(self._store), _MOST_COPIED_BYTES, set()
        names = {entry.name for entry in _entries(path)}  # one that cannot be listed may still be entered
        known = (each for each in mounts | self._likely if each != path and is_under(each, path))
        for name in names | {os.path.relpath(each, path).split("/")[0] for each in known}:
            real, imitation = os.path.join(path, name), f"{lower}/{name}"
            with contextlib.suppress(OSError):
                status = os.lstat(real)
                if stat.S_ISLNK(status.st_mode):
                    os.symlink(os.readlink(real), imitation)
                elif (
                    stat.S_ISREG(status.st_mode)
                    and status.st_size < room
                    and os.access(real, os.R_OK | os.W_OK)
                ):
                    room -= status.st_size
                    copy_file(real, imitation)
                else:
                    os.mkdir(imitation) if stat.S_ISDIR(status.st_mode) else open(imitation, "w").close()
                    rest.add(real)
        if not self._overlay(lower, path):
            raise OSError(f"{self._store} cannot hold an overlay")
        return rest

    def _overlay(self, lower: str, path: str) -> bool:
        """Returns whether it could be mounted."""
        store = self._store
        if path == SHARED_MEMORY:  # which must stay in memory, for CUDA cannot pin a disk's pages
            store = self._layout.memory_store or store
        layer = f"{store}/layers/{zlib.crc32(os.fsencode(path))}-{os.path.basename(path)[:100]}"
        if not os.path.exists(layer):  # a launch that resumes finds the earlier one's
            os.makedirs(layer)
            os.symlink(path, f"{layer}/real")
            self._prepare(f"{layer}/upper", path, whole=lower == path)
        # Named by descriptor, since a path may hold commas and colons.
        folders = [os.open(each, os.O_PATH) for each in (lower, f"{layer}/upper", _new_folder(layer))]
        named = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(
            *folders
        )
        try:
            for options in self._options:
                with contextlib.suppress(OSError):
                    call("mount", "overlay", self.path + path, "overlay", 0, f"{named},{options}")
                    return True
            return False
        finally:
            for descriptor in folders:
                os.close(descriptor)

    def _prepare(self, upper: str, path: str, whole: bool) -> None:
        """Make upper folders on the way to likely paths, since in a user namespace others' cannot be copied up."""
        folders = {path}
        if whole and os.getuid():
            for each in self._likely:
                while is_under(each, path) and each not in folders:
                    folders.add(each)
                    each = os.path.dirname(each)
        existing = {
            real: os.path.join(upper, real[len(path) :].lstrip("/"))
            for real in folders
            if os.path.isdir(real)
        }
        for real in sorted(existing, reverse=True):
            os.makedirs(existing[real], exist_ok=True)
            ours = 0o700 if os.access(real, os.W_OK) else 0o500
            os.chmod(existing[real], stat.S_IMODE(os.stat(real).st_mode) & ~0o700 | ours)


def _new_folder(parent: str) -> str:
    os.mkdir(path := f"{parent}/{os.urandom(6).hex()}")
    return path
