"""From what a user names, a folder or an hf:// URI, to a checked local folder."""

import os
from pathlib import Path

from gradsnap.golden.manifest import Manifest, read_manifest
from gradsnap.golden.shards import check_files
from gradsnap.hub.uri import is_uri, parse_uri


def locate(source: str | os.PathLike[str]) -> tuple[Path, Manifest]:
    if is_uri(text := os.fspath(source)):
        # Imported here, so that a local folder needs no huggingface_hub.
        from gradsnap.hub.fetch import fetch
        from gradsnap.hub.lock import find_pin

        uri = parse_uri(text)
        fetched = fetch(uri, find_pin(uri))
        return fetched.folder, fetched.manifest
    folder = Path(source)
    manifest = read_manifest(folder)
    check_files(folder, manifest)
    return folder, manifest
