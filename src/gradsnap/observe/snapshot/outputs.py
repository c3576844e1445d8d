"""Add a forward pass's outputs to a snapshot, wherever their rows and tokens came from."""

from dataclasses import dataclass

from torch import Tensor

from gradsnap.frameworks.walking import storage_of
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.snapshot.layout import RowLayout
from gradsnap.observe.snapshot.mapping import Mapping, logits_shard, pads_vocabulary
from gradsnap.observe.snapshot.pieces import Piece, Problem, Snapshot


@dataclass
class Outputs:
    manifest: Manifest
    layout: RowLayout
    snapshot: Snapshot
    step: int
    mapping: Mapping

    def add(self, kind: str, name: str, values: Tensor, positions: Tensor, divisor: float = 1.0) -> None:
        key, rows = key_of(kind, name, self.step), self.layout.stored_rows(positions)
        (box,) = storage_of(key, values).weight().boxes()
        local, leading = Piece(box.values, box.offset), self.layout.leading_axes(values.ndim)
        shape = (values.shape[:leading].numel(), *values.shape[leading:]) if values.ndim else ()
        entry = self.manifest.tensors.get(key)  # there is none yet while recording
        if not shape or shape[0] != len(rows):
            detail = f"shape {list(values.shape)} does not fit {len(rows)} {self.layout.unit}"
            self.snapshot.problems[key] = Problem("shape", detail)
            return
        held, last_offset = local.values, local.offset[-1] if values.ndim > 1 else 0
        rows = rows.view(values.shape[:leading])[local.box[:leading]].flatten()
        held = held.flatten(0, leading - 1)
        if entry is not None:
            if kind == "logits" and len(shape) == len(entry.shape) > 1:
                held, last_offset, width = self._vocabulary(held, last_offset, shape[-1], entry.shape[-1])
                shape = (*shape[:-1], width)
            if list(shape[1:]) != entry.shape[1:]:
                detail = f"shape {list(values.shape)}, and the golden's rows have shape {entry.shape[1:]}"
                self.snapshot.problems[key] = Problem("shape", detail)
                return
        self.snapshot.add_rows(key, held, rows, divisor, last_offset)

    def _vocabulary(self, held: Tensor, offset: int, width: int, vocabulary: int) -> tuple[Tensor, int, int]:
        """Undo a vocabulary that the mapping declares as sharded or padded."""
        padded = pads_vocabulary(self.mapping)
        if shard := logits_shard(self.mapping):
            rank, size = shard
            chunk = width if padded else -(-vocabulary // size)
            offset += rank * chunk
            if padded or width == min(chunk, vocabulary - offset):
                width = chunk * size if padded else vocabulary
        if padded and width > vocabulary:
            return held[..., : max(0, vocabulary - offset)], offset, vocabulary
        return held, offset, width
