"""Copy a Hub golden from the cache to a folder of its own."""

import shutil
from pathlib import Path

from huggingface_hub import constants

from gradsnap.errors import InputError
from gradsnap.golden.atomic import check_destination, publish, staging
from gradsnap.golden.manifest import MANIFEST_NAME
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.shards import check_content
from gradsnap.hub.fetch import fetch
from gradsnap.hub.lock import Pin
from gradsnap.hub.uri import Uri


def pull_golden(uri: Uri, pin: Pin | None, destination: Path, force: bool) -> tuple[Uri, str, bool]:
    """Returns the pinned URI, the digest, and whether the folder had to be written."""
    digest, intact = _inspect(destination)
    if pin and pin.digest == digest and intact and constants.is_offline_mode():
        return pin.pinned_uri, pin.digest, False
    # What can be refused before a long download is. Online, an intact folder still fills the cache.
    try:
        check_destination(destination, force or digest is not None)
    except InputError:
        digest, intact = _inspect(destination)  # another pull may have just finished
        if digest is None:
            raise
    folder, manifest, pinned = fetch(uri, pin, repair=True)
    same = digest == manifest.digest
    if same and intact:
        return pinned, manifest.digest, False
    if digest and not same and not force:
        raise InputError(
            f"{destination} holds a different golden from {pinned}. Add --force to replace it, or name "
            "another folder with --out."
        )
    try:
        with staging(destination) as staged:
            # Copies, not links: the folder must outlive the cache.
            for name in (*manifest.stored_files, MANIFEST_NAME):
                shutil.copyfile(folder / name, staged / name)
            publish(staged, destination, force or same)
    except InputError:
        if _inspect(destination) != (manifest.digest, True):
            raise
        return pinned, manifest.digest, False  # another pull put the same golden there first
    return pinned, manifest.digest, True


def _inspect(folder: Path) -> tuple[str | None, bool]:
    """The digest of the golden in `folder`, if any, and whether all its bytes are sound."""
    digest = None
    try:
        manifest = read_manifest(folder)
        digest = manifest.digest
        check_content(folder, manifest)
    except InputError:
        return digest, False
    return digest, True
