"""Put the golden's samples into the model's arguments, for `--feed`."""

from typing import Any

import torch
from torch import Tensor

from gradsnap.errors import CouldNotRun
from gradsnap.observe.calls import IGNORE, Call, map_tensors


class Feeder:
    """Deals one step's golden rows to ranks and micro-batches, in the reference's order or backwards."""

    def __init__(self, calls: list[Call], rank: int, world: int, backwards: bool) -> None:
        self._rows = [
            {path: v[row] for path, v in call.items()} for call in calls for row in range(_count(call))
        ]
        self._rows = self._rows[::-1] if backwards else self._rows
        self._rank, self._world, self._dealt = rank, world, 0

    def feed(self, arguments: dict[Any, Any], call: Call) -> dict[Any, Any]:
        count = _count(call)
        start, self._dealt = self._dealt + self._rank * count, self._dealt + self._world * count
        if self._dealt > len(self._rows):
            raise self._other_size(f"at least {self._dealt}")
        rows = self._rows[start : start + count]
        if rows[0].keys() != call.keys():
            raise CouldNotRun(
                f"--feed has rows for the model's arguments {sorted(rows[0])}, and this command passes "
                f"{sorted(call)}. Drop it, and give both commands the same rows."
            )
        return map_tensors(
            arguments,
            lambda path, own: _stack([row[path] for row in rows], path).to(own) if path in call else own,
        )

    def finish(self) -> None:
        if self._dealt != len(self._rows):
            raise self._other_size(str(self._dealt))

    def _other_size(self, taken: str) -> CouldNotRun:
        return CouldNotRun(
            f"--feed has {len(self._rows)} rows for a step, and this command's {self._world} ranks take {taken}. Give "
            "it the reference's global batch size. Ranks that share rows, as in tensor parallelism, cannot be fed."
        )


def _count(call: Call) -> int:
    return len(next(iter(call.values())))


def _stack(rows: list[Tensor], path: str) -> Tensor:
    """Rows from different calls of the reference may have been padded to different widths."""
    if len({row.shape for row in rows}) == 1:
        return torch.stack(rows)
    return torch.nn.utils.rnn.pad_sequence(
        rows, batch_first=True, padding_value=IGNORE if "label" in path else 0
    )
