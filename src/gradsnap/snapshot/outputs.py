"""Add a forward pass's outputs to a snapshot, wherever their rows and tokens came from."""

import functools

import torch
from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.golden.keys import key_of
from gradsnap.golden.reader import Reader
from gradsnap.snapshot.local import local_piece
from gradsnap.snapshot.mapping import Mapping, logits_shard, pads_vocabulary
from gradsnap.snapshot.pieces import Problem, Snapshot


class Outputs:
    """A language model's results are stored with one row for each real token, in batch order.

    `positions` holds each token's (row, position) in the golden's batch, or for other cases each
    row's number. A negative row is padding or filler.
    """

    def __init__(self, reader: Reader, snapshot: Snapshot, step: int, mapping: Mapping | None = None) -> None:
        self._reader = reader
        self._snapshot = snapshot
        self._step = step
        self._mapping = mapping or Mapping()

    @functools.cached_property
    def _token_numbers(self) -> Tensor:
        real = self._reader.tensor(key_of("batch", "attention_mask", self._step)).bool()
        return torch.where(real, real.flatten().cumsum(0).view_as(real) - 1, -1)

    def stored_rows(self, positions: Tensor) -> Tensor:
        positions = positions.cpu().long()
        if not self._reader.manifest.is_language_model:
            return positions.flatten()
        row, position = positions.reshape(-1, 2).unbind(1)
        rows, width = self._token_numbers.shape
        if (row >= rows).any():
            raise InputError(f"positions name row {int(row.max())} of a batch of {rows}. Count rows from 0.")
        inside = (row >= 0) & (position >= 0) & (position < width)
        return torch.where(inside, self._token_numbers[row.clamp(min=0), position.clamp(0, width - 1)], -1)

    def add(self, kind: str, name: str, values: Tensor, positions: Tensor, divisor: float = 1.0) -> None:
        key, rows = key_of(kind, name, self._step), self.stored_rows(positions)
        local = local_piece(key, values)
        tokens = self._reader.manifest.is_language_model
        shape = (values.shape[:-1].numel(), *values.shape[-1:]) if tokens else tuple(values.shape)
        entry = self._reader.manifest.tensors.get(key)  # there is none yet while recording
        if not shape or shape[0] != len(rows):
            detail = f"shape {list(values.shape)} does not fit {len(rows)} {'tokens' if tokens else 'rows'}"
            self._snapshot.problems[key] = Problem("shape", detail)
            return
        held, last_offset = local.values, local.offset[-1] if values.ndim > 1 else 0
        leading = values.ndim - 1 if tokens else 1
        rows = rows.view(values.shape[:leading])[local.box[:leading]].flatten()
        held = held.flatten(0, leading - 1)
        if entry is not None:
            if kind == "logits" and len(shape) == len(entry.shape) > 1:
                held, last_offset, width = self._vocabulary(held, last_offset, shape[-1], entry.shape[-1])
                shape = (*shape[:-1], width)
            if list(shape[1:]) != entry.shape[1:]:
                detail = f"shape {list(values.shape)}, and the golden's rows have shape {entry.shape[1:]}"
                self._snapshot.problems[key] = Problem("shape", detail)
                return
        self._snapshot.add_rows(key, held, rows, divisor, last_offset)

    def _vocabulary(self, held: Tensor, offset: int, width: int, vocabulary: int) -> tuple[Tensor, int, int]:
        """Undo a vocabulary that the mapping declares as sharded or padded."""
        padded = pads_vocabulary(self._mapping)
        if shard := logits_shard(self._mapping):
            rank, size = shard
            chunk = width if padded else -(-vocabulary // size)
            offset += rank * chunk
            if padded or width == min(chunk, vocabulary - offset):
                width = chunk * size if padded else vocabulary
        if padded and width > vocabulary:
            return held[..., : max(0, vocabulary - offset)], offset, vocabulary
        return held, offset, width
