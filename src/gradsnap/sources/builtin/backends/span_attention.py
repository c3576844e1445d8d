"""A Hugging Face backend's own attention, masked by sequence, over keys gathered from all context ranks."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from gradsnap.errors import CouldNotRun
from gradsnap.sources.builtin.backends.spans import Spans, provide_spans
from gradsnap.sources.builtin.context import Context

_NAME = "gradsnap_spans"


def use_span_attention(model: Any, context: Context, purpose: str) -> None:
    from transformers import AttentionInterface
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    base = getattr(getattr(model, "config", None), "_attn_implementation", None)
    if base == _NAME:
        return
    if base not in ("eager", "sdpa"):
        raise CouldNotRun(f"{purpose} runs on the eager, sdpa and te backends. Choose one of them.")
    if not model._supports_attention_backend:
        raise CouldNotRun(
            f"{purpose} needs a model that uses transformers' AttentionInterface, and {type(model).__name__} "
            "does not. Plug in your own with FILE.py:NAME."
        )
    mesh = context.mesh("cp") if context.sizes["cp"] > 1 else None
    causal = context.task.causal

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **kwargs: Any
    ) -> Any:
        kwargs.pop("attention_mask", None)
        if "spans" not in kwargs:
            raise CouldNotRun(f"{purpose} needs a model that passes keyword arguments on to its attention.")
        allowed = allowed_pairs(kwargs.pop("spans"), causal, kwargs.get("sliding_window"))
        if mesh is not None:
            key, value = _gather_sequence(key, mesh), _gather_sequence(value, mesh)
        if base == "sdpa":
            return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, allowed, **kwargs)
        bias = torch.zeros_like(allowed, dtype=query.dtype).masked_fill_(~allowed, -torch.inf)
        return sys.modules[type(module).__module__].eager_attention_forward(
            module, query, key, value, bias, **kwargs
        )

    # transformers builds no mask of its own for an implementation that it does not know.
    AttentionInterface.register(_NAME, attend)
    model.config._attn_implementation = _NAME
    provide_spans(model, context)


def allowed_pairs(spans: Spans, causal: bool, window: int | None) -> Tensor:
    """[rows, 1, this rank's queries, all keys]."""

    def pair(values: Tensor) -> tuple[Tensor, Tensor]:
        return values[:, None, spans.local, None], values[:, None, None, spans.gathered]

    distance = torch.sub(*pair(spans.position))
    # Padding attends to itself, so that no row of the softmax is empty.
    allowed = torch.eq(*pair(spans.sequence)) & (pair(spans.real)[1] | (distance == 0))
    if causal:
        allowed &= distance >= 0
    return allowed & (distance.abs() < window) if window else allowed


def _gather_sequence(values: Tensor, mesh: DeviceMesh) -> Tensor:
    # Each rank's queries contribute a part of every key's gradient.
    return DTensor.from_local(values.contiguous(), mesh, [Shard(2)]).full_tensor(grad_placements=[Partial()])
