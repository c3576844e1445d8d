"""A copy-on-write view of the file system that needs no mount: a tree of links to the real files.

`tree/PATH` stands for `PATH`. It starts as a placeholder, a link to the real entry. Before a folder is changed it
is expanded into a folder of placeholders, and before a file is changed it is copied. So any program can create,
move and delete in an expanded folder, and only the tree changes.
"""

import contextlib
import errno
import fcntl
import os
import stat
import zlib
from _io import FileIO
from collections.abc import Iterator

# These are not the ones that `redirect` replaces.
from posix import (
    access,
    chmod,
    getcwd,
    listdir,
    lstat,
    mkdir,
    readlink,
    rename,
    scandir,
    symlink,
    unlink,
    utime,
)

from gradsnap.sources.command.sandbox.layout import KERNEL_FOLDERS, SHARED_MEMORY, Layout, is_under

PLACEHOLDER = "/././"  # its target starts so, and that tells it from the user's own links
_MOST_NEARBY_ENTRIES = 400
_SMALL_BYTES = 2**16
_MOST_LINKS = 40
_KERNEL, _MEMORY = tuple(f"{folder}/" for folder in KERNEL_FOLDERS), f"{SHARED_MEMORY}/"


def exists(path: str) -> bool:
    return access(path, os.F_OK, follow_symlinks=False)


def link_target(path: str) -> str:
    """Empty for what is no link."""
    try:
        return readlink(path)
    except OSError:
        return ""


def copy_file(source: str, target: str, content: bool = True) -> None:
    status = lstat(source)
    with FileIO(target, "w") as copy:
        if content:
            with FileIO(source) as original:
                while block := original.read(2**20):
                    while block:
                        block = block[copy.write(block) :]
    chmod(target, stat.S_IMODE(status.st_mode))
    utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def nearby_folders(start: str) -> list[str]:
    """`start` and the nearest folders in it, up to a few hundred entries in all."""
    found, waiting, room = [], [start], _MOST_NEARBY_ENTRIES
    for folder in waiting:
        with contextlib.suppress(OSError), scandir(folder) as listing:
            entries = [entry for entry, _ in zip(listing, range(room + 1), strict=False)]
            if len(entries) <= room or folder == start:
                found.append(folder)
                room = max(0, room - len(entries))
                inner = (entry for entry in entries if not entry.name.startswith((".", "__")))
                waiting += sorted(entry.path for entry in inner if entry.is_dir(follow_symlinks=False))
    return found


class Shadow:
    """A `path` is what the script calls a file, and its `place` is where that file is now."""

    def __init__(self, layout: Layout) -> None:
        self._folder = f"{layout.stores[0]}/shadow"
        self.tree = f"{self._folder}/tree"
        own = (layout.recording or layout.folder, layout.folder, os.path.dirname(layout.compiled))
        self._own = tuple(f"{folder}/" for folder in own)
        self._layout = layout

    def create(self) -> None:
        os.makedirs(self._folder)
        symlink(PLACEHOLDER, self.tree)

    def move_in(self, nearby: bool) -> None:
        """Make this process's relative paths and temporary files, and so its children's, lead into the tree."""
        here = self.path_of(getcwd())
        if nearby:  # so that a shell can write to the logs that are there
            for folder in nearby_folders(here):
                if self.is_covered(folder):
                    self.expand(folder, copy_small_files=True)
        os.environ["PWD"] = self.expand(here)
        os.chdir(os.environ["PWD"])
        temporary, link = self.expand(self._layout.temporary), self._layout.temporary_link
        os.environ["TMPDIR"] = link if exists(link) else temporary

    def path_of(self, place: str) -> str:
        return place[len(self.tree) :] or "/" if is_under(place, self.tree) else place

    def is_covered(self, path: str) -> bool:
        """False for the launch's own folders and the kernel's, which are used as they are."""
        folder = f"{path}/"
        if folder.startswith(_KERNEL):
            return path == "/dev" or (folder.startswith(_MEMORY) and not folder.startswith(self._own))
        return not folder.startswith(self._own)

    def find(self, given: str, follow: bool = True) -> tuple[str, str]:
        """The path, absolute and without links, and its place, which need not exist."""
        whole = self.path_of(given if given.startswith("/") else f"{getcwd()}/{given}")
        names, links = whole.split("/")[::-1], 0
        top = ("", "" if link_target(self.tree) else self.tree)
        way = [top]
        while names:
            name = names.pop()
            if name in ("", "."):
                continue
            if name == "..":
                way = way[:-1] or [top]
                continue
            path, place = (f"{above}/{name}" for above in way[-1])
            if not self.is_covered(path) and ".." not in names:
                rest = "/".join([path, *reversed(names)])
                if not self.is_covered(rest):
                    return rest, rest
            if is_under(place, self.tree):
                self._refresh(path, place)
            target = link_target(place)
            if target.startswith(PLACEHOLDER):
                place = target[len(PLACEHOLDER) - 1 :]
            elif target and (follow or names):
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), given)
                way = [top] if target.startswith("/") else way
                names += self.path_of(target).split("/")[::-1]
                continue
            way.append((path, place))
        return way[-1][0] or "/", way[-1][1] or "/"

    def _refresh(self, path: str, place: str) -> None:
        """Follow what other processes have done to the real entry since its folder was expanded."""
        if access(place, os.F_OK) or not (exists(place) or exists(path)):
            return
        with self._locked():  # which also waits for a folder that is being expanded
            if link_target(place).startswith(PLACEHOLDER) and not access(place, os.F_OK):
                unlink(place)
            folder, name = os.path.split(path)
            if not exists(place) and exists(path) and name not in (self.old_names(folder) or {name}):
                _imitate(path, place)
                self._note_names(folder, [name], "a")

    def expand(self, folder: str, copy_small_files: bool = False) -> str:
        """Returns its place, where entries can now be made and removed. That may not exist, or be no folder."""
        path, place = self.find(folder)
        if is_under(place, self.tree) or not self.is_covered(path):
            return place
        own = self.tree if path == "/" else f"{self.expand(os.path.dirname(path))}/{os.path.basename(path)}"
        if not exists(place) or not stat.S_ISDIR(lstat(place).st_mode):
            return own
        with self._locked():
            if link_target(own):
                mkdir(staged := self._new_name())
                names = listdir(place) if access(place, os.R_OK) else []
                for name in names:
                    with contextlib.suppress(FileNotFoundError, PermissionError):
                        _imitate(os.path.join(place, name), f"{staged}/{name}", copy_small_files)
                if place == path:
                    self._note_names(path, names, "w")
                unlink(own)
                rename(staged, own)
        return own

    def entry(self, given: str, follow: bool = False) -> str:
        """Its place in the tree, where it can be made, moved or removed. That may be a placeholder."""
        path, place = self.find(given, follow)
        if path == "/" or not self.is_covered(path):
            return place
        return f"{self.expand(os.path.dirname(path))}/{os.path.basename(path)}"

    def writable(self, given: str, content: bool = True, follow: bool = True) -> str:
        """A place where it can be changed. Without `content`, an old file is about to be emptied."""
        own = self.entry(given, follow)
        if not (target := link_target(own)).startswith(PLACEHOLDER):
            return own
        if stat.S_ISDIR(mode := lstat(target).st_mode):
            return self.expand(given)
        if stat.S_ISREG(mode):
            copy_file(target, staged := self._new_name(), content)
            with self._locked():
                rename(staged, own) if link_target(own) else unlink(staged)
        return own

    def old_names(self, folder: str) -> set[str] | None:
        """What the real folder held when it was expanded, and "". None if the command made this folder."""
        try:
            with FileIO(self._names_file(folder)) as file:
                return set(os.fsdecode(file.readall()).split("/"))
        except FileNotFoundError:
            return None

    def forget(self, folder: str) -> None:
        """It has been moved or removed, so one that takes its name is new."""
        with contextlib.suppress(FileNotFoundError):
            unlink(self._names_file(folder))

    def _note_names(self, folder: str, names: list[str], mode: str) -> None:
        with FileIO(self._names_file(folder), mode) as file:
            file.write(os.fsencode("".join(f"{name}/" for name in names)))

    def _names_file(self, folder: str) -> str:
        return f"{self._folder}/names-{zlib.crc32(os.fsencode(folder))}-{os.path.basename(folder)[:50]}"

    def _new_name(self) -> str:
        return f"{self._folder}/{os.urandom(6).hex()}"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with FileIO(f"{self._folder}/lock", "w") as lock:
            _flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                _flock(lock, fcntl.LOCK_UN)  # another thread may have forked, and so kept it open


_flock = fcntl.flock  # taken before `locks` wraps it


def _imitate(real: str, place: str, copy_small_files: bool = False) -> None:
    if copy_small_files and not real.endswith((".py", "lock")):  # these must be known by their real selves
        status = lstat(real)
        if stat.S_ISREG(status.st_mode) and status.st_size < _SMALL_BYTES and access(real, os.R_OK):
            return copy_file(real, place)
    symlink(link_target(real) or PLACEHOLDER + real[1:], place)
