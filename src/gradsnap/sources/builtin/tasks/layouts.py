"""The built-in layouts. Each turns padded rows into one or more micro-batches.

A layout is given `input_ids`, `attention_mask`, `targets` and `positions`. What it returns holds
the model's keyword arguments, and `targets` and `positions` laid out like the logits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradsnap.errors import CouldNotRun
from gradsnap.observe.calls import IGNORE
from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.tasks.splitting import pack, round_up

_PADDING = {"attention_mask": 0, "targets": IGNORE, "positions": -1}


@dataclass
class Shapes:
    """What a run's strategies and backend ask of its micro-batches."""

    sequence_multiple: int = 1  # of each sequence's padded length
    width_multiple: int = 1  # of a micro-batch's sequence dimension
    equal: bool = False  # all have one shape
    whole_width: bool = False  # as wide as the golden's batch
    microbatches: int = 1
    # Each turns one micro-batch into what this rank's model takes.
    prepare: list[Callable[[Batch], Batch]] = field(default_factory=list)


def _fit(values: Tensor, name: str, width: int) -> Tensor:
    """Cut or extend the sequence dimension to `width`."""
    missing = max(0, width - values.shape[1])
    # Any token will do where the mask hides it, and the last is known to be in the vocabulary.
    filling = values[:, -1:].repeat_interleave(missing, 1)
    return torch.cat([values[:, :width], filling.fill_(_PADDING[name]) if name in _PADDING else filling], 1)


def require_right_padding(mask: Tensor, who: str) -> None:
    if (mask[:, 1:] > mask[:, :-1]).any():
        raise CouldNotRun(f"{who} needs rows that are padded on the right only. Record such a batch.")


def padded(rows: Batch, context: Context) -> Batch:
    """Padded only to its own longest row, so that a lone row takes the model's unpadded path."""
    needs, mask = context.shared(Shapes), rows["attention_mask"]
    width = mask.shape[1] if needs.equal or needs.whole_width else int(mask.any(0).nonzero().max()) + 1
    width = round_up(width, math.lcm(needs.sequence_multiple, needs.width_multiple))
    return {name: _fit(values, name, width) for name, values in rows.items()}


def packed(rows: Batch, context: Context) -> list[Batch]:
    """Sequences end to end in one row, told apart by `position_ids` that restart."""
    needs, mask = context.shared(Shapes), rows["attention_mask"]
    require_right_padding(mask, "The packed layout")
    multiple = math.lcm(context.run.pack_multiple, needs.sequence_multiple)
    lengths = [round_up(length, multiple) for length in mask.sum(1).tolist()]
    longest = round_up(mask.shape[1], multiple)
    capacity = context.run.pack_tokens or len(lengths) * longest
    if max(lengths) > capacity:
        raise CouldNotRun(
            f"A sequence of {max(lengths)} tokens does not fit --pack-tokens {capacity}. Raise it."
        )
    packs = []
    for members in pack(lengths, capacity):
        spans = [(row, lengths[row], False) for row in members]
        used = sum(lengths[row] for row in members)
        total = round_up(
            capacity if needs.equal else used, math.lcm(needs.sequence_multiple, needs.width_multiple)
        )
        # The rest of the pack is filler sequences, since not every kernel can skip a gap.
        spans += [(0, min(longest, total - start), True) for start in range(used, total, longest)]
        packs.append(_join(rows, spans))
    return packs


def _join(rows: Batch, spans: list[tuple[int, int, bool]]) -> Batch:
    def span(name: str, row: int, length: int, is_filler: bool) -> Tensor:
        values = _fit(rows[name][row : row + 1], name, length)
        return torch.full_like(values, _PADDING[name]) if is_filler and name in _PADDING else values

    names = ("input_ids", "targets", "positions")
    joined = {name: torch.cat([span(name, *each) for each in spans], 1) for name in names}
    return joined | {"position_ids": torch.cat([torch.arange(length) for _, length, _ in spans])[None]}
