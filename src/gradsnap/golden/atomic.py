"""Put a golden in place so that a crash at any moment leaves the old one or the new one, whole.

Shards are named after their content, so the new ones can move in beside the old. Replacing the
manifest, which is one rename, then switches from one golden to the other.
"""

import contextlib
import fcntl
import os
import re
import shutil
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from gradsnap.errors import InputError
from gradsnap.golden.manifest import MANIFEST_NAME

# The writer's names. Any other file, a model's own weights included, is never deleted.
OWN_SHARD = re.compile(r"[a-z]+-[0-9a-f]{16}\.safetensors")
_STAGING = re.compile(r"\..*\.partial-[0-9a-f]{32}")


def check_destination(destination: Path, force: bool) -> None:
    if destination.exists() and not destination.is_dir():
        raise InputError(f"{destination} is a file. Name a folder for the golden.")
    if not destination.exists():
        return
    names = [name for name in os.listdir(destination) if name != "lost+found"]  # as on a new volume
    if MANIFEST_NAME in names and _is_golden(destination, names):
        if not force:
            raise InputError(f"{destination} already holds a golden. Add --force to replace it.")
    elif any(not OWN_SHARD.fullmatch(name) and not name.startswith(".") for name in names):
        raise InputError(f"{destination} holds other files and no golden. Name a new or empty folder.")


def _is_golden(folder: Path, names: list[str]) -> bool:
    """True for a damaged golden too, but not for another tool's manifest.json."""
    with (folder / MANIFEST_NAME).open("rb") as file:
        start = file.read(4096)
    return any(map(OWN_SHARD.fullmatch, names)) or (b'"format_version"' in start and b'"task"' in start)


@contextlib.contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A scratch folder on the destination's file system, removed on exit."""
    destination = destination.resolve()
    # An existing folder may be a mount point, with its parent on another file system.
    parent = destination if destination.is_dir() else destination.parent
    folder = parent / f".{destination.name[:50]}.partial-{uuid.uuid4().hex}"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            with locked(parent):
                for place in {parent, destination.parent}:
                    _remove_abandoned(place)
                folder.mkdir()
                held.enter_context(locked(folder))
            yield folder
    except OSError as error:
        raise InputError(
            f"Cannot write the golden at {destination}: {error.strerror or error}. Nothing there was lost. "
            "Free some space or choose another folder."
        ) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(staged: Path, destination: Path, force: bool) -> None:
    """Move the complete golden in `staged` to `destination`."""
    destination = destination.resolve()
    for path in staged.iterdir():
        sync(path)
    with locked(destination.parent):
        check_destination(destination, force)  # again: another recorder may have finished meanwhile
        if not destination.exists():
            staged.rename(destination)
            sync(destination.parent)
            return
        shards = {path.name for path in staged.iterdir()} - {MANIFEST_NAME}
        for name in shards:
            (staged / name).replace(destination / name)
        sync(destination)
        (staged / MANIFEST_NAME).replace(destination / MANIFEST_NAME)
        sync(destination)
        for name in os.listdir(destination):
            if OWN_SHARD.fullmatch(name) and name not in shards:
                with contextlib.suppress(OSError):  # the new golden is whole with or without this
                    (destination / name).unlink()


def is_staging(folder: Path) -> bool:
    return bool(_STAGING.fullmatch(folder.name))


def remove_abandoned_goldens(parent: Path) -> None:
    with contextlib.suppress(OSError), locked(parent):
        _remove_abandoned(parent)


def _remove_abandoned(parent: Path) -> None:
    """A killed recorder leaves its scratch folder, but not its lock on it."""
    for folder in filter(is_staging, parent.glob(".*.partial-*")):
        with contextlib.suppress(OSError), locked(folder, fcntl.LOCK_NB):
            shutil.rmtree(folder)


@contextlib.contextmanager
def locked(folder: Path, flags: int = 0) -> Iterator[None]:
    """Locks the folder itself, so that no lock file is left beside a golden."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        except OSError:
            # Some network file systems cannot lock a folder. Writing goes on, and clean-up does not.
            if flags:
                raise
        yield
    finally:
        os.close(descriptor)


def start_syncing(paths: list[Path]) -> None:
    """In the background, so that `publish` has less to wait for. It syncs again, and reports any failure."""

    def sync_all() -> None:
        with contextlib.suppress(OSError):
            for path in paths:
                sync(path)

    threading.Thread(target=sync_all, daemon=True).start()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
