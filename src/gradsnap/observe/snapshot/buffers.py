"""A model's buffers as a snapshot. Those that a step changes, such as running means, are among its results."""

import torch
from torch import Tensor, nn

from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import Renamed, join, named_modules, storage_of
from gradsnap.golden.keys import key_of
from gradsnap.observe.snapshot.pieces import Piece, Snapshot


def as_real(buffer: Tensor) -> Tensor:
    """A complex one, such as a rotary table, is stored and loaded through a view of its two parts."""
    return torch.view_as_real(buffer) if buffer.is_complex() else buffer


def named_buffers(model: nn.Module, persistent_only: bool = False) -> dict[str, Tensor]:
    """Less those on the meta device, and sparse ones, such as a graph's edges, which would be huge if stored whole."""
    if isinstance(model, Renamed):
        return {model.rename(name): v for name, v in named_buffers(model.model, persistent_only).items()}
    return {
        join(prefix, name): as_real(buffer)
        for prefix, module in named_modules(model)
        for name, buffer in module._buffers.items()
        if buffer is not None
        and not buffer.is_meta
        and buffer.layout == torch.strided
        and not (persistent_only and name in module._non_persistent_buffers_set)
    }


def add_buffers(snapshot: Snapshot, buffers: dict[str, Tensor], kind: str, step: int) -> None:
    for name, buffer in buffers.items():
        for box in storage_of(name, buffer).weight().boxes():
            snapshot.add(key_of(kind, name, step), Piece(box.values, box.offset))


def is_same(now: Tensor, before: Tensor | None, rounding: float = 0.0) -> bool:
    """Whether a buffer still has its values. It may have been cast or moved since."""
    if before is None or now.shape != before.shape:
        return False
    before = before.to(now)
    same = (now == before) | (now.isnan() & before.isnan())
    if rounding and now.is_floating_point():
        same |= torch.isclose(now.float(), before.float(), rtol=rounding, atol=rounding * 2**-14)
    return bool(same.all())


class SavedBuffers:
    """A copy of a model's persistent buffers as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._saved = {name: to_local(buffer).clone() for name, buffer in named_buffers(model, True).items()}

    def changed(self) -> dict[str, Tensor]:
        buffers = named_buffers(self._model, True).items()
        return {name: now for name, now in buffers if not is_same(to_local(now), self._saved.get(name))}

    @torch.no_grad()
    def restore(self) -> None:
        for name, buffer in self.changed().items():
            if name in self._saved:
                local, saved = to_local(buffer), self._saved[name]
                (local if local.shape == saved.shape else buffer.resize_(saved.shape)).copy_(saved)
