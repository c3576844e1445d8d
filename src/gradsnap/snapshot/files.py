"""Snapshots in a plain safetensors file, which any framework can write."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gradsnap.errors import InputError, suggest
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.manifest import refuse_lfs_pointer
from gradsnap.golden.reader import Reader
from gradsnap.snapshot.pieces import Problem, Snapshot


def _real_tokens(reader: Reader, key: str) -> Tensor | None:
    """For a language model's logits, the mask that picks the stored rows out of batch × sequence."""
    parts = parse_key(key)
    if parts.kind != "logits" or not reader.manifest.is_language_model:
        return None
    return reader.tensor(key_of("batch", "attention_mask", parts.step)).bool()


def save_candidate(path: Path, tensors: dict[str, Tensor], reader: Reader, dtype: str, device: str) -> None:
    stored = {}
    for key, values in tensors.items():
        real = _real_tokens(reader, key)
        if real is not None and len(values) == real.sum():
            values = values.new_zeros(*real.shape, values.shape[-1]).index_put_((real,), values)
        stored[key] = values.contiguous()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(stored, path, {"gradsnap": f"{dtype} {device}"})
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write {path}: {error}. Give --save another folder.") from None


def load_candidate(path: Path, reader: Reader) -> tuple[Snapshot, dict[str, str]]:
    """The file's tensors, and the dtype and device that `save_candidate` noted."""
    try:
        with path.open("rb") as raw:
            refuse_lfs_pointer(path, raw.read(64))
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            noted = (file.metadata() or {}).get("gradsnap", "").split()
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {path} as safetensors: {error}. Give a golden or a whole .safetensors file."
        ) from None
    snapshot = Snapshot()
    for key, values in tensors.items():
        add_foreign(snapshot, reader, key, values)
    return snapshot, dict(zip(("dtype", "device"), noted, strict=False))


def add_foreign(snapshot: Snapshot, reader: Reader, key: str, values: Tensor) -> None:
    manifest, parts = reader.manifest, parse_key(key)
    canonical = next((name for name, p in manifest.parameters.items() if parts.name in p.aliases), parts.name)
    key = str(parts._replace(name=canonical))
    results = ("loss", "logits", "grad", "input_grad", "grad_norm", "update")
    if key not in manifest.tensors or parts.kind not in results:
        idle = (
            parts.kind in ("grad", "update")
            and canonical in manifest.parameters
            and parts.step <= manifest.steps
        )
        if not idle or values.any():
            hint = suggest(key, manifest.keys(*results))
            snapshot.problems[key] = Problem("extra", f"the golden has no such tensor.{hint}")
        return
    shape = manifest.tensors[key].shape
    real = _real_tokens(reader, key)
    if real is not None and values.ndim == 3 and len(values) == len(real):
        width = min(values.shape[1], real.shape[1])
        values = values[:, :width][real[:, :width]] if not real[:, width:].any() else values
    if not shape and values.numel() == 1:
        values = values.reshape(())
    if list(values.shape) == shape:
        snapshot.add_whole(key, values if values.dtype != torch.float64 else values.float())
    else:
        wanted = shape if real is None else [*real.shape, shape[-1]]
        snapshot.problems[key] = Problem("shape", f"shape {list(values.shape)}, and the golden's is {wanted}")
