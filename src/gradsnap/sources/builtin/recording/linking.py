"""Find a model's weights in its checkpoint's safetensors files, by content, since transformers renames many."""

import json

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.golden.derived import checkpoint_file
from gradsnap.golden.manifest import SHARD_NAME, Link, TaskEntry

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FINGERPRINT_ELEMENTS = 16


class Checkpoint:
    def __init__(self, task: TaskEntry) -> None:
        self._task, self._links = task, dict[object, list[Link]]()
        self._places: dict[str, tuple[str, torch.Size]] = {}  # each tensor's file and shape
        try:
            self.files = [name for name in self._file_names() if SHARD_NAME.fullmatch(name)]
            for name in self.files:
                with safe_open(checkpoint_file(task, name), "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        values = file.get_tensor(key)
                        self._links.setdefault(_fingerprint(values), []).append(Link(name, key))
                        self._places[key] = name, values.shape
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise InputError(
                f"Cannot read the checkpoint of {task.model}: {error}. Check its files."
            ) from None

    def shape(self, name: str) -> torch.Size | None:
        return self._places[name][1] if name in self._places else None

    def read(self, name: str) -> Tensor:
        with safe_open(checkpoint_file(self._task, self._places[name][0]), "pt") as file:
            return file.get_tensor(name)

    def find(self, name: str, values: Tensor) -> Link | None:
        for link in sorted(self._links.get(_fingerprint(values), []), key=lambda link: link.name != name):
            with safe_open(checkpoint_file(self._task, link.file), "pt") as file:
                # As bits, which is how checksums see them: -0 is not 0.
                if torch.equal(
                    file.get_tensor(link.name).float().view(torch.int32), values.view(torch.int32)
                ):
                    return link
        return None

    def _file_names(self) -> list[str]:
        if self._has(_SINGLE):
            return [_SINGLE]
        if self._has(_INDEX):
            return sorted(
                set(json.loads(checkpoint_file(self._task, _INDEX).read_bytes())["weight_map"].values())
            )
        return []

    def _has(self, name: str) -> bool:
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return checkpoint_file(self._task, name).is_file()
        except InputError as error:
            if isinstance(error.__cause__, EntryNotFoundError):
                return False
            raise


def _fingerprint(values: Tensor) -> object:
    """A checkpoint's tensor is mapped, so this reads one page of it."""
    return values.shape, *values.flatten()[:_FINGERPRINT_ELEMENTS].float().tolist()
