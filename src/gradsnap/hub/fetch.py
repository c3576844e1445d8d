"""Bring a golden into huggingface_hub's cache: its manifest, then the files it lists, at one commit."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from gradsnap.errors import DamagedGolden, InputError
from gradsnap.golden.manifest import MANIFEST_NAME, Manifest
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.shards import check_content, check_files
from gradsnap.hub.errors import HUB_FAILURES, explained
from gradsnap.hub.lock import LOCK_PATH, Pin
from gradsnap.hub.uri import Uri

T = TypeVar("T")

# Every rank opens the golden. A larger one is left to the reader, which checks only what a rank reads.
FULL_CHECK_BYTES = 512 * 2**20


def fetch(uri: Uri, pin: Pin | None, repair: bool = False) -> tuple[Path, Manifest, Uri]:
    """The folder, its manifest, and `uri` at its commit. `repair` checks every byte and replaces damaged files.

    Ranks need no leader: the client locks each file, so one downloads it while the others wait.
    """
    if pin:
        uri = uri.at(pin.commit)
    folder = _download_manifest(uri).parent
    # The cache lays files out as snapshots/<commit>/<path>.
    uri = uri.at(folder.parts[-1 - len(Path(uri.path).parts)])
    manifest = _checked(uri, MANIFEST_NAME, functools.partial(read_manifest, folder), repair)
    if pin and manifest.digest != pin.digest:
        raise InputError(
            f"{uri} has digest {manifest.digest}, but {LOCK_PATH} pins '{pin.name}' to {pin.digest}. "
            "Restore the lock file from version control. If you trust this golden instead, remove the "
            f"entry and run `snap pull {pin.uri} --lock`."
        )
    small = sum(entry.size for entry in manifest.stored_files.values()) <= FULL_CHECK_BYTES
    check = check_content if repair or small else check_files
    for name in manifest.stored_files:
        _download(uri, name)
        _checked(uri, name, functools.partial(check, folder, _only(manifest, name)), repair)
    return folder, manifest, uri


def _download(uri: Uri, name: str, force: bool = False) -> Path:
    with explained(uri, name):
        return Path(
            hf_hub_download(
                filename=uri.file(name), force_download=force, library_name="gradsnap", **uri.repo
            )
        )


def _download_manifest(uri: Uri) -> Path:
    """The client answers from its cache, silently, when it cannot look a branch up. This says so."""
    if uri.is_pinned or constants.is_offline_mode():
        return _download(uri, MANIFEST_NAME)
    file = uri.file(MANIFEST_NAME)
    with explained(uri, MANIFEST_NAME):
        cached = try_to_load_from_cache(filename=file, **uri.repo)
    if isinstance(cached, str):
        try:
            get_hf_file_metadata(hf_hub_url(filename=file, **uri.repo))
        except HUB_FAILURES:
            path = _download(uri, MANIFEST_NAME)  # raises if the golden or the branch is gone
            logging.getLogger("gradsnap").warning(
                "The Hub did not say where %s points now. Using the cached copy, which may be old.", uri
            )
            return path
    return _download(uri, MANIFEST_NAME)


def _only(manifest: Manifest, name: str) -> Manifest:
    tensors = {key: entry for key, entry in manifest.tensors.items() if entry.file == name}
    return dataclasses.replace(manifest, files={name: manifest.files[name]}, tensors=tensors)


def _checked(uri: Uri, name: str, check: Callable[[], T], repair: bool) -> T:
    step = f"That is the cached copy. Run `snap pull {uri}`, which downloads it again."
    if repair:
        with contextlib.suppress(InputError):
            return check()
        _download(uri, name, force=True)
        step = f"A fresh download is no better, so {uri} is damaged on the Hub. Push the golden again."
    try:
        return check()
    except DamagedGolden as error:
        raise InputError(f"{error.problem} {step}") from None
