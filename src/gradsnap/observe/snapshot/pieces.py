"""A snapshot is what one rank holds of each result: views of its tensors, and where they lie."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gradsnap.launch import collective


@dataclass(frozen=True)
class Piece:
    """A box of a golden's tensor. It stands for `values / divisor`."""

    values: Tensor
    offset: tuple[int, ...]
    divisor: float = 1.0

    @property
    def rows(self) -> tuple[int, int]:
        return (self.offset[0], self.offset[0] + len(self.values)) if self.offset else (0, 1)

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offset, self.values.shape, strict=True))

    def overlap(self, start: int, window: Tensor) -> tuple[int, Tensor, Tensor] | None:
        """Where this piece meets golden rows read from `start` on: its own first row, and both views."""
        if not self.offset:
            return 0, self.values.reshape(1), window
        top, bottom = self.rows
        first, last = max(start, top), min(start + len(window), bottom)
        if first >= last:
            return None
        # A needless view is not free: it hands the GIL to a reading thread.
        own = self.values if (first, last) == (top, bottom) else self.values[first - top : last - top]
        same = own.shape == window.shape and not any(self.offset[1:])
        return first - top, own, window if same else window[first - start : last - start, *self.box[1:]]

    def within(self, offset: tuple[int, ...], shape: tuple[int, ...]) -> "Piece":
        """The part of it that is this box of the tensor."""
        if shape == self.values.shape:
            return self
        spans = zip(offset, shape, self.offset, strict=True)
        cut = tuple(slice(at - own, at - own + size) for at, size, own in spans)
        return Piece(self.values[cut], offset, self.divisor)

    def unscaled(self) -> Tensor:
        values = self.values.to(wide_dtype(self.values))
        return values / self.divisor if self.divisor != 1 else values


def wide_dtype(values: Tensor) -> torch.dtype:
    """fp32 or wider. torch's own promotion refuses FP8."""
    return torch.float32 if values.itemsize == 1 else torch.promote_types(values.dtype, torch.float32)


class Problem(NamedTuple):
    """A failure that needs no arithmetic."""

    check: str  # missing, extra, shape or padding
    detail: str


@dataclass
class Snapshot:
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)
    not_given: set[str] = field(default_factory=set)
    # Results of which only a sketch is known, with the golden's bands. They are the same on every rank.
    sketches: dict[str, Tensor] = field(default_factory=dict)

    def add(self, key: str, piece: Piece) -> None:
        if piece.values.numel():
            self.pieces.setdefault(key, []).append(piece)

    def add_whole(self, key: str, values: Tensor, divisor: float = 1.0) -> None:
        self.add(key, Piece(values.detach(), (0,) * values.ndim, divisor))

    def add_scalar(self, key: str, value: float) -> None:
        self.add_whole(key, torch.tensor(value, dtype=torch.float32, device="cpu"))

    def add_rows(
        self, key: str, values: Tensor, rows: Tensor, divisor: float = 1.0, last_offset: int = 0
    ) -> None:
        """Add `values[i]` as the golden's row `rows[i]`, skipping negative rows, without copying."""
        rows = rows.cpu()
        offset = (*(0,) * (values.ndim - 2), last_offset)[: values.ndim - 1]
        breaks = ((rows[1:] != rows[:-1] + 1) | (rows[:-1] < 0)).nonzero().flatten() + 1
        starts, numbers = [0, *breaks.tolist()], rows.tolist()
        for start, stop in zip(starts, [*starts[1:], len(numbers)], strict=True):
            if numbers and numbers[start] >= 0:
                self.add(key, Piece(values.detach()[start:stop], (numbers[start], *offset), divisor))


def assemble(pieces: list[Piece]) -> Tensor | None:
    """Join all ranks' pieces of one tensor on rank 0, in fp32. Collective."""
    local = [Piece(piece.unscaled().float(), piece.offset) for piece in pieces]
    if collective.world_size() > 1:
        local = [Piece(piece.values.cpu().clone(), piece.offset) for piece in local]
    found = [piece for held in collective.gather_to_first(local) for piece in held]
    return joined(found) if found else None


def joined(pieces: list[Piece]) -> Tensor:
    """The tensor that they are boxes of."""
    if len(pieces) == 1 and not any(pieces[0].offset):
        return pieces[0].values
    shape = [max(piece.box[axis].stop for piece in pieces) for axis in range(len(pieces[0].offset))]
    whole = pieces[0].values.new_zeros(shape)
    for piece in pieces:
        whole[piece.box] = piece.values
    return whole
