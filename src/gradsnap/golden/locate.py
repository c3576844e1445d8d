"""From what a user names, a folder or an hf:// URI, to a checked local folder."""

import os
from pathlib import Path

from gradsnap.golden.manifest import Manifest, read_manifest
from gradsnap.golden.shards import check_files


def locate(source: str | os.PathLike[str]) -> tuple[Path, Manifest]:
    folder = Path(source)
    manifest = read_manifest(folder)
    check_files(folder, manifest)
    return folder, manifest
