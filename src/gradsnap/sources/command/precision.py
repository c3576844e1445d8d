"""Which precision a watched step really ran in, and which the script asked for."""

import os
from typing import Any

import torch
from torch import nn

from gradsnap.observe.instruments.precision import has_fp8_modules
from gradsnap.sources.command.conditions import LOW_DTYPES, Conditions


def precision_of_step(
    model: nn.Module, device: torch.device, updated: set[torch.dtype], conditions: Conditions
) -> tuple[str, set[str]]:
    """The dtype as `--dtype` names it, and the noises of all that the script chose, even if it was turned off."""
    modules = list(model.modules())
    autocasts = {dtype for device_type, dtype in conditions.autocasts if device_type == device.type}
    chosen = {LOW_DTYPES[dtype] for dtype in autocasts | conditions.casts if dtype in LOW_DTYPES}
    fixed = {LOW_DTYPES[p.dtype] for p in model.parameters() if p.dtype in LOW_DTYPES}
    fixed |= {"fp8"} if has_fp8_modules(model) else set()
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
        uses_cudnn = any(isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase) for module in modules)
        uses_engine = any(type(module).__module__.startswith("transformer_engine") for module in modules)
        cudnn: Any = torch.backends.cudnn
        wanted = conditions.tf32 or uses_engine or (uses_cudnn and cudnn.conv.fp32_precision == "tf32")
        if wanted and (conditions.full_precision or os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"):
            chosen.add("tf32")
    ran = fixed if conditions.full_precision else fixed | chosen
    lowest = next((name for name in ("fp8", "bf16", "fp16", "tf32") if name in ran), "fp32")
    has_masters = not updated & LOW_DTYPES.keys()
    return lowest + "-mixed" * (has_masters and lowest in LOW_DTYPES.values()), fixed | chosen
