"""A model's buffers as a snapshot. Those that a step changes, such as running means, are among its results."""

from torch import Tensor, nn

from gradsnap.frameworks.walking import join, named_modules, storage_of
from gradsnap.golden.keys import key_of
from gradsnap.snapshot.pieces import Piece, Snapshot


def named_buffers(model: nn.Module, persistent_only: bool = False) -> dict[str, Tensor]:
    return {
        join(prefix, name): buffer
        for prefix, module in named_modules(model)
        for name, buffer in module._buffers.items()
        if buffer is not None and not (persistent_only and name in module._non_persistent_buffers_set)
    }


def add_buffers(snapshot: Snapshot, buffers: dict[str, Tensor], kind: str, step: int) -> None:
    for name, buffer in buffers.items():
        for box in storage_of(name, buffer).weight().boxes():
            snapshot.add(key_of(kind, name, step), Piece(box.values, box.offset))
