"""Read a batch of ready tensors."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.golden.manifest import refuse_lfs_pointer

BATCH_KEYS = ("input_ids", "attention_mask", "labels")


def _load(path: Path) -> dict[str, Tensor]:
    if path.is_fifo():
        raise InputError(f"{path} is a pipe, and safetensors cannot be read from one. Save it to a file.")
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {path} as safetensors: {error}. Check the path and the file."
        ) from None


def holds_only_text(path: Path) -> bool:
    return path.suffix.lower() != ".safetensors" or _load(path).keys() <= set(BATCH_KEYS)


def read_inputs(path: Path) -> tuple[dict[str, Tensor], list[str]]:
    """Any model's arguments and labels, by row; and those that the file has with the rows end to end."""
    tensors = _load(path)
    if "labels" not in tensors or not tensors["labels"].ndim or len(tensors) < 2:
        raise InputError(f"{path} needs 'labels', with one entry for each row, and the model's arguments.")
    rows, flattened = len(tensors["labels"]), []
    for name, values in tensors.items():
        of_images = name.startswith(("pixel_", "image_")) and "input_ids" in tensors
        if of_images and values.ndim and len(values) > rows > 0 and len(values) % rows == 0:
            tensors[name] = values.unflatten(0, (rows, -1))  # as a processor joins patches and images
            flattened.append(name)
        elif not values.ndim or len(values) != rows:
            raise InputError(
                f"In {path}, '{name}' has shape {list(values.shape)}, and there are {rows} rows "
                "of labels. Make the row every tensor's first dimension, and give each row as many patches."
            )
    return {
        name: v.float() if v.is_floating_point() else v if v.dtype == torch.bool else v.long()
        for name, v in sorted(tensors.items(), key=lambda item: item[0] == "labels")
    }, flattened


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A language model's batch."""
    tensors = _load(path)
    for name in BATCH_KEYS:
        if name not in tensors:
            raise InputError(f"{path} has no '{name}'. It needs {', '.join(BATCH_KEYS)}.")
        values = tensors[name]
        if values.ndim != 2 or values.shape != tensors["input_ids"].shape or not values.numel():
            raise InputError(
                f"In {path}, '{name}' has shape {list(values.shape)}. All three need one batch × sequence."
            )
        # Past 2 / eps, which is 256 in bf16, an id may already have been rounded to its neighbour.
        if values.is_floating_point() and not (
            torch.equal(values.double(), values.double().round())
            and values.double().abs().max() < 2 / torch.finfo(values.dtype).eps
        ):
            raise InputError(f"In {path}, '{name}' is not exact whole numbers. Save it as int64.")
    if extra := sorted(tensors.keys() - set(BATCH_KEYS)):
        raise InputError(f"{path} also holds '{extra[0]}', which would be ignored. Remove it, or use --case.")
    return {name: tensors[name].long() for name in BATCH_KEYS}
