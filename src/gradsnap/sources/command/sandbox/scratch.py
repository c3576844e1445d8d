"""Scratch folders, which the next run of gradsnap removes if their owner was killed."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gradsnap.environment import cache_folder
from gradsnap.sources.command.sandbox.layout import SHARED_MEMORY

_PREFIX = "gradsnap-run-"
_LOCK = "owner"  # a file, since NFS cannot lock a folder for other machines
RECORDING_LINK = "recording"  # to the unfinished golden that its owner writes


def scratch_parent() -> Path:
    """In the cache, since the nodes of a cluster usually share the home folder and not the temporary one."""
    folder = cache_folder() / "launches"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(tempfile.gettempdir())


def local_parents() -> list[Path]:
    """For an overlay's changes, which cannot be on NFS or on another overlay."""
    return [Path(folder) for folder in (tempfile.gettempdir(), "/var/tmp", SHARED_MEMORY)]


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve()
    with contextlib.ExitStack() as stack:
        stack.callback(remove, folder)
        lock = stack.enter_context((folder / "unlocked").open("w"))
        with contextlib.suppress(OSError):  # where nothing can be locked, nothing is taken for abandoned
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "unlocked").rename(folder / _LOCK)
        stack.callback(_empty, folder)
        yield folder


def remove_abandoned() -> None:
    for parent in (cache_folder() / "launches", *local_parents()):
        for folder in parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                    _remove_if_unlocked(folder)


def _remove_if_unlocked(folder: Path) -> None:
    from gradsnap.golden.atomic import remove_abandoned_goldens

    with (folder / _LOCK).open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if (folder / RECORDING_LINK).is_symlink():
            remove_abandoned_goldens((folder / RECORDING_LINK).readlink().parent)
        _empty(folder)
    remove(folder)


def _empty(folder: Path) -> None:
    """All but the lock, so that a removal that is cut short is finished later."""
    with contextlib.suppress(OSError):
        for entry in list(folder.iterdir()):
            if entry.name != _LOCK:
                remove(entry)


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            return path.unlink()
        shutil.rmtree(path, ignore_errors=True)
        if path.exists():  # it holds folders that forbid that, as an overlay's work folder does
            path.chmod(0o700)
            for entry in list(path.iterdir()):
                remove(entry)
            path.rmdir()
