"""A model's buffers as a snapshot. Those that a step changes, such as running means, are among its results."""

import torch
from torch import Tensor, nn

from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import join, named_modules, storage_of
from gradsnap.golden.keys import key_of
from gradsnap.golden.reader import Reader
from gradsnap.observe.snapshot.mapping import Mapping, source_names
from gradsnap.observe.snapshot.pieces import Piece, Problem, Snapshot


def as_real(buffer: Tensor) -> Tensor:
    """A complex one, such as a rotary table, is stored and loaded through a view of its two parts."""
    return torch.view_as_real(buffer) if buffer.is_complex() else buffer


def named_buffers(model: nn.Module, persistent_only: bool = False) -> dict[str, Tensor]:
    return {
        join(prefix, name): as_real(buffer)
        for prefix, module in named_modules(model)
        for name, buffer in module._buffers.items()
        if buffer is not None and not (persistent_only and name in module._non_persistent_buffers_set)
    }


def add_buffers(snapshot: Snapshot, buffers: dict[str, Tensor], kind: str, step: int) -> None:
    for name, buffer in buffers.items():
        for box in storage_of(name, buffer).weight().boxes():
            snapshot.add(key_of(kind, name, step), Piece(box.values, box.offset))


def add_new_buffers(
    snapshot: Snapshot, model: nn.Module, reader: Reader, mapping: Mapping, step: int
) -> None:
    """The buffers that the golden's step changed. Of its other persistent ones, only NaN and infinity count."""
    manifest = reader.manifest
    own = {source_names(mapping, name)[0]: buffer for name, buffer in named_buffers(model).items()}
    for name in (name for name, entry in manifest.buffers.items() if entry.persistent):
        key, buffer = key_of("new_buffer", name, step), own.get(name)
        entry = manifest.tensors.get(key)
        if entry is None:
            # One that changes and has no result went infinite in the golden too.
            watched = not manifest.buffers[name].changes
            spoilt = buffer is not None and watched and not to_local(buffer).isfinite().all()
            if spoilt and reader.tensor(key_of("buffer", name)).isfinite().all():
                snapshot.problems[key] = Problem("non_finite", "it holds NaN or infinity")
        elif buffer is None:
            snapshot.not_given.add(key)  # it may go by another name, or be on another pipeline stage
        elif list(buffer.shape) != entry.shape:
            detail = f"shape {list(buffer.shape)}, and the golden's is {entry.shape}"
            snapshot.problems[key] = Problem("shape", detail)
        else:
            add_buffers(snapshot, {name: buffer}, "new_buffer", step)


class SavedBuffers:
    """A copy of a model's persistent buffers as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._saved = {name: to_local(buffer).clone() for name, buffer in named_buffers(model, True).items()}

    def changed(self) -> dict[str, Tensor]:
        def same(now: Tensor, before: Tensor | None) -> bool:
            if before is None or now.shape != before.shape:
                return False
            return bool(((now == before) | (now.isnan() & before.isnan())).all())

        buffers = named_buffers(self._model, True).items()
        return {name: buffer for name, buffer in buffers if not same(to_local(buffer), self._saved.get(name))}

    @torch.no_grad()
    def restore(self) -> None:
        for name, buffer in self.changed().items():
            if name in self._saved:
                local, saved = to_local(buffer), self._saved[name]
                (local if local.shape == saved.shape else buffer.resize_(saved.shape)).copy_(saved)
