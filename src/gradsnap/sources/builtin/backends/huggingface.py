"""Hugging Face's own attention implementations: eager, sdpa, flex and flash."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradsnap.environment import NO_GPU, package_problem, package_version
from gradsnap.errors import CouldNotRun, Unavailable
from gradsnap.observe.instruments.precision import attention_kernel
from gradsnap.sources.builtin.backends.span_attention import use_span_attention
from gradsnap.sources.builtin.backends.spans import provide_spans
from gradsnap.sources.builtin.context import Batch, Context, accepts_meta
from gradsnap.sources.builtin.step import Loop
from gradsnap.sources.builtin.tasks.layouts import Shapes
from gradsnap.sources.builtin.tasks.positions import first_position, takes_positions

IMPLEMENTATIONS = {"eager": "eager", "sdpa": "sdpa", "flex": "flex_attention", "flash": "flash_attention_2"}
SDPA_KERNELS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def features(device: str) -> dict[str, str | None]:
    on_gpu = None if device == "cuda" else NO_GPU
    flash = None if package_version("flash-attn") else "needs: pip install --no-build-isolation flash-attn"
    return {
        "built-in Hugging Face models": package_problem("transformers"),
        "goldens on the Hub": package_problem("huggingface_hub"),
        **{f"sdpa:{kernel}": _kernel_problem(kernel, device) for kernel in SDPA_KERNELS},
        "flex": on_gpu or (None if package_version("triton") else "needs: pip install triton"),
        "flash, te:flash": "; ".join(filter(None, (on_gpu, flash))) or None,
    }


def _kernel_problem(kernel: str, device: str) -> str | None:
    heads = torch.zeros(1, 2, 64, 64, device=device, dtype=torch.float16)
    try:
        with sdpa_kernel(SDPA_KERNELS[kernel]):
            nn.functional.scaled_dot_product_attention(heads, heads, heads)
    except RuntimeError:
        return "this GPU has no such kernel" if device == "cuda" else NO_GPU
    return None


def attention(context: Context) -> str:
    """The attention to build the reference model with, if this machine can run it."""
    name = context.run.backend.partition(":")[0]
    if name != "eager" and context.task.from_case:
        raise CouldNotRun(
            f"A case's model chooses its own kernels, so '{name}' does not apply. Drop --backend."
        )
    if name in ("flex", "flash") and context.device.type != "cuda":
        raise Unavailable(f"The {name} backend has a backward pass only on CUDA. Run it on a GPU.")
    # Left to itself, transformers would fetch a substitute kernel from the Hub.
    if name == "flash" and package_version("flash-attn") is None:
        raise Unavailable("The flash backend needs the flash-attn package. Install it, or use sdpa:flash.")
    if name == "flash" and context.compute_dtype == torch.float32:
        raise CouldNotRun("FlashAttention has no fp32 kernel. Use --dtype bf16 or fp16.")
    return IMPLEMENTATIONS[name]


@accepts_meta
def huggingface(model: nn.Module, context: Context) -> nn.Module:
    name, _, pinned = context.run.backend.partition(":")
    pinned = pinned if name == "sdpa" else ""  # other backends end here too
    if not context.task.from_case:  # a case's model was not built with this attention
        context.shared(Loop).kernel = lambda loss: attention_kernel(loss, f"{name}:{pinned or 'compiled'}")
    causal = context.task.causal
    if pinned:
        # For the whole run: activation checkpointing repeats the forward pass during the backward.
        context.cleanup.enter_context(sdpa_kernel(SDPA_KERNELS[pinned]))
        context.hooks.around_forward.append(lambda: _explain_refusal(context.run.backend))
    if pinned == "flash" and causal:
        context.shared(Shapes).prepare.append(_drop_needless_mask)
    if context.run.layout == "packed":
        if not takes_positions(model):
            raise CouldNotRun(
                f"{type(model).__name__} takes no position_ids, so it cannot tell packed sequences apart."
            )
        # transformers detects packed rows itself in causal models, which is the path that users run.
        if not causal:
            use_span_attention(model, context, "Packing a masked language model")
        elif first_position(model):
            provide_spans(model, context)
    return model


def _drop_needless_mask(batch: Batch) -> Batch:
    """The flash kernel takes no mask, and no real token of a causal model sees padding on its right."""
    mask = batch.get("attention_mask")
    if mask is None or (mask[:, 1:] > mask[:, :-1]).any():
        return batch
    return {name: value for name, value in batch.items() if name != "attention_mask"}


@contextlib.contextmanager
def _explain_refusal(backend: str) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        except RuntimeError as error:
            if "No available kernel" not in str(error) and "No viable backend" not in str(error):
                raise
            reasons = [str(warning.message).split(" (Triggered")[0] for warning in caught]
            reasons = [text for text in reasons if "not used because" not in text and "disabled" not in text]
            why = " ".join(dict.fromkeys(reasons)) or "This device has no such kernel."
            raise Unavailable(f"{backend} cannot take this input. {why}") from None
