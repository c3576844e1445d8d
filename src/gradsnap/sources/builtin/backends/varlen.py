"""torch's own flash attention over sequences of any lengths, which needs no flash-attn package."""

from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun
from gradsnap.sources.builtin.backends.optional import import_on_gpu, import_problem, refuse_axes
from gradsnap.sources.builtin.backends.spans import Spans, provide_spans
from gradsnap.sources.builtin.context import Context, accepts_meta
from gradsnap.sources.builtin.step import Loop

_LIBRARY = ("torch.nn.attention.varlen", "torch>=2.11")
_NAME = "gradsnap_varlen"
_HEAD_MULTIPLE = 8
_UNSUPPORTED = {
    "softcap": "caps its scores",
    "s_aux": "has attention sinks",
    "position_bias": "biases its scores",
}


def features(device: str) -> dict[str, str | None]:
    return {"varlen": import_problem(*_LIBRARY, device)}


@accepts_meta
def varlen(model: Any, context: Context) -> nn.Module:
    from transformers import AttentionInterface

    kernel = import_on_gpu(*_LIBRARY, context.device.type).varlen_attn
    refuse_axes(context, "cp")
    if context.compute_dtype == torch.float32:
        raise CouldNotRun("Flash attention has no fp32 kernel. Use --dtype bf16 or fp16.")
    if not context.task.tokens or not model._supports_attention_backend:
        raise _refusal("is not a language model that uses transformers' AttentionInterface")
    if getattr(model.config, "attention_chunk_size", None):
        raise _refusal("attends in chunks")
    calls: list[None] = []

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **kwargs: Any
    ) -> Any:
        if "spans" not in kwargs:
            raise _refusal("does not pass keyword arguments on to its attention")
        for name in (name for name in _UNSUPPORTED if kwargs.get(name) is not None):
            raise _refusal(_UNSUPPORTED[name])
        calls[:] = [None]
        (rows, heads, width, size), spans = query.shape, kwargs["spans"]
        padded = -(-max(size, value.shape[-1]) // _HEAD_MULTIPLE) * _HEAD_MULTIPLE

        def by_token(values: Tensor) -> Tensor:
            values = values.to(context.compute_dtype).repeat_interleave(heads // values.shape[1], 1)
            return (
                nn.functional.pad(values, (0, padded - values.shape[-1]))
                .transpose(1, 2)
                .flatten(0, 1)
                .contiguous()
            )

        reach = (kwargs.get("sliding_window") or 0) - 1
        offsets, longest = _offsets(spans), spans.max_length
        output = kernel(
            *map(by_token, (query, key, value)), offsets, offsets, longest, longest,
            scale=kwargs.get("scaling") or size**-0.5, window_size=(reach, 0 if context.task.causal else reach),
        )  # fmt: skip
        return output[..., : value.shape[-1]].unflatten(0, (rows, width)), None

    def kernel_that_ran(loss: Tensor) -> str | None:
        if not calls and context.sizes["pp"] == 1:
            raise _refusal("never called its attention through transformers' AttentionInterface")
        return "varlen" if calls else None

    AttentionInterface.register(_NAME, attend)
    model.config._attn_implementation = _NAME
    context.shared(Loop).kernel = kernel_that_ran
    provide_spans(model, context)
    return model


def _offsets(spans: Spans) -> Tensor:
    """Where each sequence starts. The kernel cannot skip padding, so that makes sequences of its own."""
    lengths = (2 * spans.sequence + spans.real).flatten().unique_consecutive(return_counts=True)[1]
    return nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def _refusal(why: str) -> CouldNotRun:
    return CouldNotRun(f"The varlen backend cannot run this model, which {why}. Use sdpa.")
