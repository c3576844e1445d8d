"""From what a user names, a folder or an hf:// URI, to a checked local folder."""

import os
from pathlib import Path

from gradsnap.errors import DamagedGolden
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import MANIFEST_NAME, Manifest
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.shards import check_files
from gradsnap.golden.task_kinds import TASKS
from gradsnap.hub.uri import is_uri, parse_uri


def locate(source: str | os.PathLike[str]) -> tuple[Path, Manifest]:
    if is_uri(text := os.fspath(source)):
        uri = parse_uri(text)
        # Imported here, so that a local folder needs no huggingface_hub.
        from gradsnap.hub.fetch import fetch
        from gradsnap.hub.lock import find_pin

        folder, manifest, _ = fetch(uri, find_pin(uri))
    else:
        folder, manifest = Path(source), read_manifest(Path(source))
        check_files(folder, manifest)
    if problem := _task_problem(manifest):
        raise DamagedGolden.because(f"{folder / MANIFEST_NAME} is not a valid manifest: {problem}.")
    return folder, manifest


def _task_problem(manifest: Manifest) -> str | None:
    kind = TASKS.get(manifest.task.kind)
    if kind is None or not (kind.from_case or manifest.task.config):
        return "its task has an unknown kind or no config"
    needed = (key_of(key, step=step) for step in range(1, manifest.steps + 1) for key in kind.stored)
    return next((f"the tensor '{key}' is not listed" for key in needed if key not in manifest.tensors), None)
