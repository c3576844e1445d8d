"""What differs between two goldens. Imports no torch."""

from pathlib import Path

from gradsnap.environment import environment_changes
from gradsnap.errors import InputError
from gradsnap.golden.manifest import MANIFEST_NAME, Manifest, TensorEntry
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.shards import is_intact, open_shard, read_rows

_LABELS = {"weight": "weights", "batch": "batch tensors", "grad": "gradients", "update": "updates"}


def differing_keys(old: Manifest, new: Manifest, kind: str) -> list[str]:
    def content(manifest: Manifest, key: str) -> object:
        entry = manifest.tensors.get(key)
        return entry and (entry.shape, entry.checksums)

    keys = dict.fromkeys(old.keys(kind) + new.keys(kind))
    return [key for key in keys if content(old, key) != content(new, key)]


def input_changes(old: Manifest, new: Manifest) -> list[str]:
    changes = []
    for kind in ("weight", "batch"):
        if keys := differing_keys(old, new, kind):
            changes.append(f"{len(keys)} {_LABELS[kind]} differ, first {keys[0]}")
    if old.task.kind != new.task.kind:
        changes.append(f"task {old.task.kind} -> {new.task.kind}")
    if old.optimizer != new.optimizer:
        changes.append(f"optimizer {old.optimizer} -> {new.optimizer}")
    # Only keys that both have: each release of transformers writes out a different set of defaults.
    before, after = old.task.config or {}, new.task.config or {}
    return changes + [
        f"config {key} {before[key]} -> {after[key]}"
        for key in before
        if before[key] != after.get(key, before[key])
    ]


def _holds_the_same(folder: Path, key: str, old: TensorEntry | None, new: TensorEntry | None) -> bool:
    """For a result whose checksums differ. They may only be cut differently: version 1 has smaller chunks."""
    if (
        not (old and new)
        or old.chunk_rows == new.chunk_rows
        or (old.dtype, old.shape) != (new.dtype, new.shape)
    ):
        return False
    stored = memoryview(bytearray(old.rows * old.row_bytes))
    try:
        with open_shard(folder / old.file) as shard:
            read_rows(shard, key, old, 0, stored)
    except InputError:  # damage is a good reason to record again
        return False
    return is_intact(new, 0, stored)


def what_moved(folder: Path, new: Manifest) -> list[str]:
    if not (folder / MANIFEST_NAME).exists():
        return []
    try:
        old = read_manifest(folder)
    except InputError:
        return ["the old golden was damaged, so there is nothing to compare with"]
    moved = input_changes(old, new)
    both = old.tensors.keys() & new.tensors.keys()
    if unlike := {key for key in both if bool(old.tensors[key].bands) != bool(new.tensors[key].bands)}:
        now = "sketched" if new.tensors[min(unlike)].bands else "whole"
        moved.append(f"{len(unlike)} results are now {now}, and were not compared")
    for kind in ("loss", "logits", "grad", "update"):
        keys = [
            key
            for key in differing_keys(old, new, kind)
            if key not in unlike
            and not _holds_the_same(folder, key, old.tensors.get(key), new.tensors.get(key))
        ]
        if keys:
            total = len({*old.keys(kind), *new.keys(kind)})
            shared = (key for key in keys if key in old.tensors and key in new.tensors)
            norms = [(key, old.tensors[key].norm or 0.0, new.tensors[key].norm or 0.0) for key in shared]
            what = f"{len(keys)} of {total} {_LABELS[kind]}" if kind in _LABELS else kind
            text = f"{what} moved"
            if norms:
                key, before, after = max(norms, key=lambda item: abs(item[2] - item[1]) / (item[1] or 1.0))
                text += f"; the norm of {key} {before:.7g} -> {after:.7g}"
            moved.append(text)
    settings = (
        {name: str(value) for name, value in (m.reference | m.environment).items() if name != "date"}
        for m in (old, new)
    )
    moved = moved or ["nothing moved: inputs and results are the same, bit for bit"]
    return moved + environment_changes(*settings)
