"""goldens/gradsnap.lock: the commit and digest that each Hub golden of a project is held to."""

import contextlib
import dataclasses
import json
import re
import uuid
from dataclasses import dataclass
from pathlib import Path

from gradsnap.errors import InputError
from gradsnap.golden.atomic import locked, sync
from gradsnap.golden.schema import SchemaError, check_version, decode, read_limited
from gradsnap.hub.uri import COMMIT, Uri, parse_uri

LOCK_VERSION = 1
LOCK_PATH = Path("goldens/gradsnap.lock")
MAX_LOCK_BYTES = 16 * 2**20

_NAME = re.compile(r"\w[\w.+@=-]{0,127}")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


@dataclass(frozen=True)
class Pin:
    name: str  # of its folder, beside the lock file
    uri: str
    commit: str
    digest: str

    @property
    def pinned_uri(self) -> Uri:
        return parse_uri(self.uri).at(self.commit)


@dataclass
class _LockFile:
    lock_version: int
    goldens: list[Pin]


def read_lock() -> list[Pin]:
    """No lock file pins nothing."""
    try:
        return _parse(read_limited(LOCK_PATH, MAX_LOCK_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise InputError(f"Cannot read {LOCK_PATH}: {error.strerror}. Check its permissions.") from None
    except SchemaError as error:
        raise InputError(
            f"{LOCK_PATH} is not a valid lock file: {error} Restore it from version control, or delete it "
            "and run `snap pull URI --lock` for each golden."
        ) from None


def find_pin(uri: Uri) -> Pin | None:
    """The entry that holds `uri`, which names either the entry's branch or its commit."""
    found = [
        pin
        for pin in read_lock()
        if uri.same_place(listed := parse_uri(pin.uri)) and uri.revision in (listed.revision, pin.commit)
    ]
    if len({(pin.commit, pin.digest) for pin in found}) > 1:
        raise InputError(
            f"{LOCK_PATH} pins {uri} in different ways, as {' and '.join(pin.name for pin in found)}. "
            "Remove one entry, or put the commit in the URI."
        )
    return found[0] if found else None


def choose_name(uri: Uri, name: str | None, locking: bool) -> str:
    """The user's name for the golden, else the lock file's, else the end of its URI."""
    if name is None:
        pins = read_lock()
        own = [pin for pin in pins if uri.same_place(pin.pinned_uri)]
        own.sort(key=lambda pin: uri.revision not in (parse_uri(pin.uri).revision, pin.commit))
        name = own[0].name if own else uri.name
        for pin in pins:
            if locking and not own and pin.name == name:
                raise InputError(f"In {LOCK_PATH}, '{name}' is already {pin.uri}. Give another with --name.")
    if not _is_name(name):
        raise InputError(f"{name!r} cannot name a folder in {LOCK_PATH.parent}/. Give another with --name.")
    return name


def write_pin(pin: Pin) -> None:
    """Add the entry, or replace the one of its name. A crash leaves the old file or the new one."""
    path = LOCK_PATH.resolve()
    partial = path.with_name(f".{path.name}.partial-{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent), contextlib.ExitStack() as cleanup:  # two writers must keep both entries
            pins = {entry.name: entry for entry in read_lock()}
            pins[pin.name] = _keeping_branch(pin, pins.get(pin.name))
            content = _LockFile(LOCK_VERSION, [pins[name] for name in sorted(pins)])
            cleanup.callback(partial.unlink, missing_ok=True)
            partial.write_text(json.dumps(dataclasses.asdict(content), indent=2) + "\n", encoding="utf-8")
            sync(partial)
            partial.replace(path)
            sync(path.parent)
    except OSError as error:
        raise InputError(
            f"Cannot write {LOCK_PATH}: {error.strerror}. Nothing in it was lost. Free some space or check "
            "its permissions, and run the command again."
        ) from None


def _keeping_branch(new: Pin, old: Pin | None) -> Pin:
    """Locking a commit moves the entry's branch there. Dropping the branch would leave it unpinned."""
    if old and parse_uri(new.uri).is_pinned:
        branch = parse_uri(old.uri)
        if not branch.is_pinned and branch.same_place(new.pinned_uri):
            return dataclasses.replace(new, uri=old.uri)
    return new


def _is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and name != LOCK_PATH.name


def _parse(data: bytes) -> list[Pin]:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        cause = "it holds a merge conflict" if b"<<<<<<< " in data else f"it is not JSON ({error})"
        raise SchemaError(f"{cause}.") from None
    check_version(LOCK_PATH, fields, "lock", LOCK_VERSION)
    pins, names = decode(_LockFile, fields).goldens, set()
    for pin in pins:
        if pin.name in names:
            raise SchemaError(f"it lists {pin.name!r} twice.")
        names.add(pin.name)
        _check_pin(pin)
    return pins


def _check_pin(pin: Pin) -> None:
    if not _is_name(pin.name):
        raise SchemaError(f"the name {pin.name!r} is not a plain folder name.")
    if not COMMIT.fullmatch(pin.commit):
        raise SchemaError(f"the commit of '{pin.name}' is not 40 hex digits.")
    if not _DIGEST.fullmatch(pin.digest):
        raise SchemaError(f"the digest of '{pin.name}' is not sha256: and 64 hex digits.")
    try:
        uri = parse_uri(pin.uri)
    except InputError as error:
        raise SchemaError(str(error)) from None
    if uri.is_pinned and uri.revision != pin.commit:
        raise SchemaError(f"the URI and the commit of '{pin.name}' disagree.")
