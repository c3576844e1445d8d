"""`cp`: each rank holds two balanced chunks of every sequence."""

from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun
from gradsnap.sources.builtin.assembly import Blocks
from gradsnap.sources.builtin.backends.span_attention import allowed_pairs, use_span_attention
from gradsnap.sources.builtin.backends.spans import Spans
from gradsnap.sources.builtin.context import Context, accepts_meta
from gradsnap.sources.builtin.strategies.dry_run import dry_run, dry_run_model, longest_row
from gradsnap.sources.builtin.tasks.language_model import logits_of
from gradsnap.sources.builtin.tasks.layouts import Shapes

_NAME = "gradsnap_dry_run"
# Of the median token's logits. A model that can be split gives zero, or rounding.
_MOST_CHANGE = 1e-4


@accepts_meta
def cp(model: nn.Module, context: Context) -> nn.Module:
    """The data-parallel strategy that follows averages gradients over context ranks too."""
    context.shared(Shapes).sequence_multiple = 2 * context.sizes["cp"]
    if not context.shared(Blocks).split_by_backend:
        use_span_attention(model, context, "Context parallelism")
        _require_attention_only(context)
    return model


@torch.no_grad()
@dry_run("cp")
def _require_attention_only(context: Context) -> None:
    """Ranks exchange keys and values and nothing else, and mask them by position and window alone.

    A dry run, with an attention that looks at no other token, shows whether that is enough for the model.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import eager_mask

    model, ids = dry_run_model(context), longest_row(context)
    length, masks_differ = ids.shape[1], list[bool]()
    spans, positions = Spans({"input_ids": ids}, 0, 1), torch.arange(length, device=ids.device)[None]

    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **kwargs: Any,
    ) -> Any:
        if key.shape[2] != length:
            raise _refusal(model, "attends to more than its tokens' own keys")
        allowed = allowed_pairs(spans, context.task.causal, kwargs.get("sliding_window"))
        by_pair = any(isinstance(v, Tensor) and v.ndim > 2 for v in kwargs.values())
        masks_differ.append(by_pair or not _says_only(attention_mask, allowed))
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        # A sum, since a product of query and key would cancel their rotary positions.
        output = value + query.mean(-1, keepdim=True) + key.mean(-1, keepdim=True)
        return output.transpose(1, 2).contiguous(), None

    AttentionInterface.register(_NAME, attend)
    AttentionMaskInterface.register(_NAME, eager_mask)
    model.config._attn_implementation = _NAME
    batch = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
    logits = logits_of(model, batch)
    has_own_mask = any(masks_differ)
    backwards = logits_of(model, {name: values.flip(1) for name, values in batch.items()}).flip(1)
    if ((backwards - logits).norm(dim=-1) / logits.norm(dim=-1)).median() > _MOST_CHANGE:
        raise _refusal(
            model,
            "depends on the order of its tokens outside attention: it has recurrent or convolutional layers, "
            "or takes positions from elsewhere than position_ids",
        )
    if has_own_mask:
        raise _refusal(
            model, "has a mask or bias of its own in attention, such as chunks or a choice of keys"
        )


def _says_only(mask: Tensor | None, allowed: Tensor) -> bool:
    """Whether the model's own mask allows these pairs, and favours none of them."""
    if mask is None:
        return bool(allowed.all())
    same = torch.where(allowed, mask == 0, mask < -1e4) if mask.is_floating_point() else mask == allowed
    return bool(same.all())


def _refusal(model: nn.Module, reason: str) -> CouldNotRun:
    return CouldNotRun(
        f"cp exchanges only attention's keys and values between ranks, and {type(model).__name__} {reason}. "
        "Use another strategy, or plug in your own with --strategy FILE.py:NAME."
    )
