"""How a step's outputs are stored: one row for each row of the batch, or for each real token.

`positions` say where a candidate's outputs lie in the golden's batch. A negative row is padding or filler.
"""

import numpy as np
import torch
from torch import Tensor, nn

from gradsnap.errors import InputError

Positions = Tensor | tuple[Tensor, Tensor] | None


class RowLayout:
    """A position is a row's number."""

    unit = "rows"

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def positions(self, rows: list[int]) -> Tensor:
        return torch.tensor(rows, device="cpu")

    def stored_rows(self, positions: Tensor) -> Tensor:
        return positions.cpu().long().flatten()

    def leading_axes(self, ndim: int) -> int:
        """How many of an output's dimensions, or of its positions', count its stored rows."""
        return 1

    def tokens(self) -> np.ndarray | None:
        """Each stored row's row and position in the batch, if they are tokens."""
        return None

    def to_batch(self, stored: Tensor) -> Tensor:
        return stored

    def from_batch(self, values: Tensor) -> Tensor:
        return values

    def batch_shape(self, stored: list[int]) -> list[int]:
        return stored

    def place(self, logits: Tensor, given: Positions, own_rows: list[int]) -> Tensor:
        """The positions of a user's output: those `given`, or else those of the rows that this rank took."""
        if given is not None and (
            not isinstance(given, Tensor) or given.ndim != 1 or (given >= self.rows).any()
        ):
            raise InputError(
                f"This golden's outputs are by row, so give positions as row numbers, each below {self.rows}."
            )
        return self.positions(own_rows) if given is None else given


class TokenLayout(RowLayout):
    """A position is a token's row and its place in that row. Tokens are stored in batch order."""

    unit = "tokens"

    def __init__(self, mask: Tensor) -> None:
        super().__init__(len(mask))
        self._real = real = mask.bool()
        self._numbers = torch.where(real, real.flatten().cumsum(0).view_as(real) - 1, -1)

    def positions(self, rows: list[int]) -> Tensor:
        numbers = super().positions(rows)
        real = self._real[numbers.clamp(min=0)]
        row = numbers[:, None].expand_as(real).where(real, -1)
        return torch.stack([row, torch.arange(real.shape[1], device="cpu").expand_as(real)], -1)

    def stored_rows(self, positions: Tensor) -> Tensor:
        row, position = positions.cpu().long().reshape(-1, 2).unbind(1)
        if (row >= self.rows).any():
            raise InputError(
                f"positions name row {int(row.max())} of a batch of {self.rows}. Count rows from 0."
            )
        width = self._real.shape[1]
        inside = (row >= 0) & (position >= 0) & (position < width)
        return torch.where(inside, self._numbers[row.clamp(min=0), position.clamp(0, width - 1)], -1)

    def leading_axes(self, ndim: int) -> int:
        return ndim - 1

    def tokens(self) -> np.ndarray | None:
        return self._real.nonzero().numpy().T

    def to_batch(self, stored: Tensor) -> Tensor:
        if len(stored) != self._real.sum():
            return stored
        return stored.new_zeros(*self._real.shape, stored.shape[-1]).index_put_((self._real,), stored)

    def from_batch(self, values: Tensor) -> Tensor:
        if values.ndim != 3 or len(values) != self.rows or self._real[:, values.shape[1] :].any():
            return values
        return values[:, : self._real.shape[1]][self._real[:, : values.shape[1]]]

    def batch_shape(self, stored: list[int]) -> list[int]:
        return [*self._real.shape, stored[-1]]

    def place(self, logits: Tensor, given: Positions, own_rows: list[int]) -> Tensor:
        if given is None:
            own = self.positions(own_rows)
            if logits.ndim != 3 or len(logits) != len(own):
                raise InputError(
                    f"The logits have shape {list(logits.shape)}, and this rank's batch is "
                    f"{list(own.shape[:2])}. Give positions= to say which token each one belongs to."
                )
            # A collator may pad to another width.
            return nn.functional.pad(own, (0, 0, 0, logits.shape[1] - own.shape[1]), value=-1)
        if not isinstance(given, Tensor):
            given = torch.stack(torch.broadcast_tensors(*map(torch.as_tensor, given)), -1)
        if given.shape[-1:] != (2,) or given.numel() != 2 * logits.shape[:-1].numel():
            raise InputError(
                f"positions has shape {list(given.shape)}. Give a row and a position for each token "
                f"of the logits: {[*logits.shape[:-1], 2]}."
            )
        return given
