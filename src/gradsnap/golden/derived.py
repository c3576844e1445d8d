"""Tensors that a golden does not store: they are drawn from a seed, or read from the model's checkpoint."""

import functools
import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.golden.generator import uniform
from gradsnap.golden.manifest import Link, Seeded, TaskEntry, TensorEntry
from gradsnap.golden.pinned import bytes_of
from gradsnap.golden.shards import is_intact


def derive_rows(
    task: TaskEntry, key: str, entry: TensorEntry, start: int, stop: int, device: torch.device
) -> Tensor:
    """Whole chunks, checked. They are on `device` if they are drawn, and else on the CPU."""
    if entry.seeded is not None:
        values = draw_rows(entry.seeded, entry.shape, start, stop, device)
        # There is no file to be damaged, so one chunk shows that a GPU draws the same bits.
        checked = values if values.is_cpu else values[: entry.chunk_rows].cpu()
        if not is_intact(entry, start, bytes_of(checked)):
            raise InputError(
                f"'{key}', drawn from its seed on {device.type}, fails its checksum. Report this as a bug, and "
                "record the golden again with --no-sketch."
            )
        return values
    assert entry.link is not None
    read = _read_rows(task, entry.link, entry.shape, start, stop)
    if read is None or not is_intact(entry, start, bytes_of(read)):
        remedy = "Clear the model from the Hugging Face cache" if task.revision else "Restore that checkpoint"
        raise InputError(
            f"'{entry.link.name}' in {checkpoint_file(task, entry.link.file)} is not the golden's '{key}', which "
            f"links to it. {remedy}, or record the golden again with --model."
        )
    return read


def draw_rows(seeded: Seeded, shape: list[int], start: int, stop: int, device: torch.device | str) -> Tensor:
    row, run = math.prod(shape[1:]), math.prod(shape) // len(seeded.means)
    first, end = start * row, stop * row
    values = uniform(seeded.seed, first, end - first, device).mul_(float(seeded.spread))
    for number in range(first // run, -(-end // run)):
        values[max(0, number * run - first) : (number + 1) * run - first].add_(float(seeded.means[number]))
    return values.view(stop - start, *shape[1:])


def _read_rows(task: TaskEntry, link: Link, shape: list[int], start: int, stop: int) -> Tensor | None:
    path = checkpoint_file(task, link.file)
    try:
        with safe_open(path, "pt") as file:
            stored = file.get_slice(link.name)
            if stored.get_shape() != shape:
                return None
            rows = stored[start:stop] if shape else file.get_tensor(link.name).reshape(1)
            return rows.to(torch.float32, copy=True)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read the golden's linked weights from {path}: {error}. Put the checkpoint back there"
            f"{'' if path.is_absolute() else ', run from the folder where it was recorded'}, or record the golden "
            "again with --model."
        ) from None


def checkpoint_file(task: TaskEntry, name: str) -> Path:
    """A Hub model's file is fetched when it is first needed, so a pipeline stage fetches only its own."""
    if task.revision is None:
        return Path(task.model or "", name)
    try:
        path = _download(task.model, task.revision, name)
        if not path.exists():  # the cache was cleared
            path = _download.__wrapped__(task.model, task.revision, name)
    except Exception as error:
        raise InputError(
            f"The Hub did not give {name} of {task.model}@{task.revision}: {' '.join(str(error).split())} "
            "Check your connection and your token."
        ) from error
    return path


@functools.cache
def _download(model: str, revision: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name, revision=revision))
