"""Liger's Triton kernels, applied as the Trainer's `use_liger_kernel` applies them, with the fused loss."""

import sys
from typing import Any
from unittest import mock

from torch import Tensor, nn

from gradsnap.errors import CouldNotRun
from gradsnap.sources.builtin.backends.huggingface import huggingface
from gradsnap.sources.builtin.backends.optional import import_on_gpu, import_problem, refuse_axes
from gradsnap.sources.builtin.context import Batch, Context, accepts_meta
from gradsnap.sources.builtin.tasks.language_model import TokenLoss

_LIBRARY = ("liger_kernel.transformers.monkey_patch", "liger-kernel")


def features(device: str) -> dict[str, str | None]:
    return {"liger": import_problem(*_LIBRARY, device)}


@accepts_meta
def liger(model: Any, context: Context) -> nn.Module:
    patches = import_on_gpu(*_LIBRARY, context.device.type)
    refuse_axes(context, "tp", "pp", "ep")
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if not context.task.causal or kind not in patches.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise CouldNotRun(f"Liger has no kernels for {type(model).__name__}. Choose another backend.")
    if context.reader.manifest.task.auxiliary_weight:
        raise CouldNotRun(
            "The liger backend adds no auxiliary loss. Record with --set output_router_logits=false."
        )
    # Liger also replaces names in these modules, and the next run on this rank must find the old ones.
    for name in {type(module).__module__ for module in model.modules()} | {"torch.nn", "torch.nn.functional"}:
        context.cleanup.enter_context(mock.patch.dict(vars(sys.modules[name])))
    patches._apply_liger_kernel_to_instance(model)
    if "forward" in vars(model):
        context.shared(TokenLoss).fused = _fused_loss
        context.notes.append("Liger's fused loss gives no logits, so none are compared.")
    return huggingface(model, context)


def _fused_loss(model: nn.Module, batch: Batch) -> Tensor:
    inputs = {name: value for name, value in batch.items() if name not in ("targets", "positions")}
    targets = batch["targets"].contiguous()
    return model(**inputs, labels=targets, shift_labels=targets, num_items_in_batch=1, skip_logits=True)[
        "loss"
    ]
