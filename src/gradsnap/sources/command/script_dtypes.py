"""Which precision a watched step really ran in, and which the script asked for."""

import os
from typing import Any

import torch
from torch import nn

from gradsnap.observe.instruments.precision import dtype_names, observe_precision
from gradsnap.observe.records import Observed
from gradsnap.sources.command.conditions import LOW_DTYPES, Conditions


def precision_of_step(
    model: nn.Module, device: torch.device, updated: set[torch.dtype], conditions: Conditions
) -> tuple[Observed, set[str]]:
    """Also the noises of all that the script chose, even if it was turned off.

    No graph is read, since a script may have compiled it, or cast a part of it down as its reference does.
    """
    autocasts = {dtype for device_type, dtype in conditions.autocasts if device_type == device.type}
    chosen = dtype_names((autocasts | conditions.casts | conditions.lifted) & LOW_DTYPES.keys())
    if _asks_for_tf32(model, device, conditions):
        chosen |= {"tf32"}
    ran = observe_precision(model, model.parameters()).compute
    if not conditions.full_precision:
        ran |= chosen
    return Observed(dtype_names(updated), ran or frozenset(["fp32"])), set(ran | chosen)


def _asks_for_tf32(model: nn.Module, device: torch.device, conditions: Conditions) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    uses_cudnn = any(isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase) for module in model.modules())
    uses_engine = any(type(module).__module__.startswith("transformer_engine") for module in model.modules())
    cudnn: Any = torch.backends.cudnn
    wanted = conditions.tf32 or uses_engine or (uses_cudnn and cudnn.conv.fp32_precision == "tf32")
    return wanted and (conditions.full_precision or os.environ.get("NVIDIA_TF32_OVERRIDE") != "0")


def reduction_dtypes(model: nn.Module, conditions: Conditions) -> frozenset[str]:
    """That the script asks for. Unless it tells its library otherwise, gradients are reduced as its weights are."""
    weights = conditions.lifted or {
        parameter.dtype for parameter in model.parameters() if parameter.requires_grad
    }
    return dtype_names(conditions.reductions or weights)
