"""Number a language model's tokens from an offset, which reaches long positions with short rows."""

import inspect
from typing import Any

import torch
from torch import Tensor

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.tasks.config_lengths import RESERVED_POSITIONS


def takes_positions(model: Any) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def first_position(model: Any) -> int:
    """RoBERTa and its kin number learned positions from after the padding index."""
    embeddings = getattr(model.base_model, "embeddings", None)
    padding = getattr(embeddings, "padding_idx", None) if hasattr(embeddings, "position_embeddings") else None
    return 0 if padding is None else padding + 1


def number_positions(model: Any, batch: dict[str, Tensor], offset: int) -> dict[str, Tensor]:
    if not takes_positions(model):
        raise InputError(
            f"{type(model).__name__} takes no position_ids, so --position-offset cannot apply. Use --max-length."
        )
    rows, width = batch["input_ids"].shape
    first = offset + first_position(model)
    return batch | {"position_ids": torch.arange(first, first + width).repeat(rows, 1)}


@torch.no_grad()
def require_positions(model: Any, batches: list[dict[str, Tensor]], limit: int | None, offset: int) -> None:
    """Refuse rows that run off a table of positions. A rotary model may go past its config's, so it is tried."""
    batch = max(batches, key=lambda batch: batch["input_ids"].shape[1])
    width = batch["input_ids"].shape[1]
    if limit is None or offset + width <= limit - RESERVED_POSITIONS:
        return
    room = limit - RESERVED_POSITIONS
    remedy = f"--position-offset {room - width}" if offset and room > width else f"--max-length {room}"
    start = f", numbered from {offset}," if offset else ""
    refusal = InputError(
        f"Rows of {width} tokens{start} go past the model's {limit} positions. Give {remedy} or less."
    )
    if offset and offset + width > limit:
        raise refusal
    row = int(batch["attention_mask"].sum(1).argmax())
    inputs = {name: batch[name][row : row + 1] for name in ("input_ids", "position_ids") if name in batch}
    try:
        model(**inputs)
    except (IndexError, RuntimeError, ValueError):
        raise refusal from None


def offset_positions(batch: Batch, offset: int, stored: Tensor, context: Context) -> Batch:
    """For a micro-batch that is otherwise ready. `stored` is the golden's `position_ids`."""
    if context.run.backend.partition(":")[0] == "te-layer":
        raise CouldNotRun(
            "te-layer numbers its rotary positions from 0, and this golden has a position offset. Use --backend te."
        )
    rows = batch["positions"][..., 0]
    if batch.get("position_ids") is None:
        numbers = int(stored[0, 0]) + torch.arange(rows.shape[-1], device=rows.device).expand_as(rows)
    else:
        numbers = batch["position_ids"] + offset
    # Padding that a layout adds must not run off a table of learned positions.
    return batch | {"position_ids": numbers.where(rows >= 0, numbers.clamp(max=int(stored.max())))}
