"""Tell a Hugging Face model which sequence each token is in, when rows are packed or split over ranks."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.tasks.layouts import Shapes, require_right_padding
from gradsnap.sources.builtin.tasks.positions import first_position
from gradsnap.sources.builtin.tasks.splitting import balanced_chunks

# ESM was trained with 15% of tokens chosen and 80% of those masked, and rescales to match.
_ESM_KEPT_SHARE = 1 - 0.15 * 0.8


class Spans:
    """One micro-batch before it is split over context-parallel ranks. It reaches layers as `spans=`."""

    def __init__(self, batch: Batch, cp_rank: int, cp_size: int) -> None:
        ids = batch["input_ids"]
        rows, width = ids.shape
        self.packed = batch.get("attention_mask") is None and "position_ids" in batch
        if self.packed:
            self.position = batch["position_ids"]
            self.sequence = (self.position == 0).flatten().cumsum(0).view_as(ids) - 1
            lengths = self.sequence.flatten().bincount()
            known = batch["positions"][..., 0] >= 0
            # A filler sequence has no known token, and attends as if all were real.
            self.real = known | (self.per_sequence(known) == 0)[self.sequence]
            self.offsets = _offsets(lengths)
            self.real_offsets = _offsets(self.per_sequence(self.real))
            self.has_gaps = not bool(self.real.all())
        else:
            self.real = batch.get("attention_mask", torch.ones_like(ids)).bool()
            require_right_padding(self.real, "This backend or strategy")
            self.position = torch.arange(width, device=ids.device).expand(rows, width)
            self.sequence = torch.arange(rows, device=ids.device)[:, None].expand(rows, width)
            lengths = torch.tensor([width])
        self.max_length = int(lengths.max())
        self.token_scale: Tensor | None = None
        self.local: Tensor | slice = slice(None)  # this rank's columns
        self.gathered: Tensor | slice = slice(None)  # all ranks' columns, rank after rank
        if cp_size > 1:
            spans = list(zip((lengths.cumsum(0) - lengths).tolist(), lengths.tolist(), strict=True))
            columns = [
                [start + place for start, length in spans for place in balanced_chunks(length, rank, cp_size)]
                for rank in range(cp_size)
            ]
            every = torch.tensor(columns, device=ids.device)
            self.local, self.gathered = every[cp_rank], every.flatten()

    def per_sequence(self, flags: Tensor) -> Tensor:
        return self.sequence[flags].bincount(minlength=int(self.sequence.max()) + 1)


def _offsets(lengths: Tensor) -> Tensor:
    return nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def provide_spans(model: Any, context: Context) -> None:
    """From now on, each micro-batch carries `spans` and explicit positions, and only this rank's tokens."""
    if any(getattr(prepare, "func", None) is _prepare for prepare in context.shared(Shapes).prepare):
        return
    embeddings: Any = getattr(model.base_model, "embeddings", None)
    mask_token = model.config.mask_token_id if getattr(embeddings, "token_dropout", False) else None
    context.shared(Shapes).prepare.append(
        functools.partial(_prepare, context, first_position(model), mask_token)
    )
    if mask_token is not None:
        _rescale_per_sequence(model, embeddings)


def _prepare(context: Context, offset: int, mask_token: int | None, batch: Batch) -> Batch:
    spans = Spans(batch, context.coordinate("cp"), context.sizes["cp"])
    if mask_token is not None:
        masked = (batch["input_ids"] == mask_token) & spans.real
        kept = 1 - spans.per_sequence(masked) / spans.per_sequence(spans.real)
        spans.token_scale = (~masked * _ESM_KEPT_SHARE / kept[spans.sequence])[:, spans.local, None]
    # Padding takes position 0, which is always inside a table of learned positions.
    batch = batch | {"position_ids": spans.position * spans.real + offset}
    by_token = {name: v for name, v in batch.items() if isinstance(v, Tensor) and v.ndim > 1}
    return batch | {name: v[:, spans.local].contiguous() for name, v in by_token.items()} | {"spans": spans}


def _rescale_per_sequence(model: nn.Module, embeddings: Any) -> None:
    """Hugging Face computes ESM's token dropout for each row, which is wrong unless a row is one whole sequence."""
    embeddings.token_dropout = False
    current: list[Tensor] = []

    def remember(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        current[:] = [kwargs["spans"].token_scale]

    def rescale(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return (output * current[0]).to(output.dtype)

    def hook_once(module: nn.Module, args: Any) -> None:
        if rescale not in embeddings.word_embeddings._forward_hooks.values():
            embeddings.word_embeddings.register_forward_hook(rescale)

    model.register_forward_pre_hook(remember, with_kwargs=True)
    # Registered last, so that it follows the hook with which tensor parallelism sums the lookup.
    embeddings.register_forward_pre_hook(hook_once)
