"""Snapshots in a plain safetensors file, which any framework can write."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gradsnap.errors import InputError, suggest
from gradsnap.golden.keys import parse_key
from gradsnap.golden.manifest import Manifest, refuse_lfs_pointer
from gradsnap.observe.snapshot.layout import RowLayout
from gradsnap.observe.snapshot.pieces import Problem, Snapshot

LayoutOf = Callable[[int], RowLayout]  # for each step


def _layout(layout_of: LayoutOf, key: str) -> RowLayout:
    parts = parse_key(key)
    return layout_of(parts.step) if parts.kind == "logits" else RowLayout(0)


def save_candidate(
    path: Path, tensors: dict[str, Tensor], layout_of: LayoutOf, dtype: str, device: str
) -> None:
    stored = {key: _layout(layout_of, key).to_batch(values).contiguous() for key, values in tensors.items()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(stored, path, {"gradsnap": f"{dtype} {device}"})
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write {path}: {error}. Give --save another folder.") from None


def load_candidate(path: Path, manifest: Manifest, layout_of: LayoutOf) -> tuple[Snapshot, dict[str, str]]:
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
        _add_foreign(snapshot, manifest, layout_of, key, values)
    return snapshot, dict(zip(("dtype", "device"), noted, strict=False))


def _add_foreign(
    snapshot: Snapshot, manifest: Manifest, layout_of: LayoutOf, key: str, values: Tensor
) -> None:
    parts = parse_key(key)
    canonical = next((name for name, p in manifest.parameters.items() if parts.name in p.aliases), parts.name)
    key = str(parts._replace(name=canonical))
    results = ("loss", "logits", "grad", "input_grad", "new_buffer", "grad_norm", "update")
    if key not in manifest.tensors or parts.kind not in results:
        of_parameter = parts.kind in ("grad", "update") and canonical in manifest.parameters
        idle = of_parameter and parts.step <= manifest.steps
        if not idle or values.any():
            hint = suggest(key, manifest.keys(*results))
            snapshot.problems[key] = Problem("extra", f"the golden has no such tensor.{hint}")
        return
    shape, layout = manifest.tensors[key].shape, _layout(layout_of, key)
    values = layout.from_batch(values)
    if not shape and values.numel() == 1:
        values = values.reshape(())
    if list(values.shape) == shape:
        snapshot.add_whole(key, values if values.dtype != torch.float64 else values.float())
    else:
        wanted = layout.batch_shape(shape)
        snapshot.problems[key] = Problem("shape", f"shape {list(values.shape)}, and the golden's is {wanted}")
