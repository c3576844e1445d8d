"""Transformer Engine's process-wide state, for one run: the import, the attention kernel and FP8."""

import functools
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version

from gradsnap.errors import CouldNotRun, Unavailable
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.step import Loop
from gradsnap.sources.builtin.tasks.layouts import Shapes

_KERNEL_VARIABLES = {"flash": "NVTE_FLASH_ATTN", "fused": "NVTE_FUSED_ATTN", "unfused": "NVTE_UNFUSED_ATTN"}
# Each recipe's class, and the function that says whether this card can run it.
RECIPES = {
    "delayed": ("DelayedScaling", "is_fp8_available"),
    "current": ("Float8CurrentScaling", "is_fp8_available"),
    "block": ("Float8BlockScaling", "is_fp8_block_scaling_available"),
    "mxfp8": ("MXFP8BlockScaling", "is_mxfp8_available"),
    "nvfp4": ("NVFP4BlockScaling", "is_nvfp4_available"),
}
_DELAYED_WARM_UP_PASSES = 3


def import_transformer_engine() -> Any:
    try:
        import transformer_engine.pytorch as te
    except Exception as error:  # a half-installed one raises FileNotFoundError, OSError or RuntimeError
        raise Unavailable(
            f"Transformer Engine cannot be imported ({type(error).__name__}: {error}). "
            "Install it with: pip install --no-build-isolation 'transformer-engine[pytorch]'"
        ) from None
    return te


def recipe_problem(name: str) -> str | None:
    available, reason = getattr(import_transformer_engine(), RECIPES[name][1])(return_reason=True)
    return None if available else f"The {name} recipe cannot run on {torch.cuda.get_device_name()}: {reason}"


def require(device_type: str) -> None:
    if device_type != "cuda":
        raise Unavailable("Transformer Engine needs a CUDA GPU. Run this on one, or choose another backend.")
    import_transformer_engine()


def start(context: Context) -> Any:
    """Set Transformer Engine up for this run, undo that when it ends, and return `transformer_engine.pytorch`."""
    require(context.device.type)
    te = import_transformer_engine()
    if context.precision.name == "fp32":
        _require_true_fp32(te, context.device)
    if context.precision.name == "fp8":
        _enable_fp8(te, context)
    return te


def _require_true_fp32(te: Any, device: torch.device) -> None:
    layer = te.Linear(256, 256, bias=False, params_dtype=torch.float32, device=device)
    inputs = torch.linspace(1, 2, 256 * 256, device=device).view(256, 256)
    with torch.no_grad():
        layer.weight.copy_(torch.eye(256, device=device))
        if not torch.equal(layer(inputs), inputs):
            raise CouldNotRun(
                "Transformer Engine is using TF32, whatever torch's flag says. Set NVIDIA_TF32_OVERRIDE=0 "
                "before the process starts, or use --dtype tf32."
            )


def _enable_fp8(te: Any, context: Context) -> None:
    from transformer_engine.common import recipe as recipes
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager

    name = context.run.fp8_recipe or "delayed"
    if problem := recipe_problem(name):
        raise Unavailable(problem)
    recipe = getattr(recipes, RECIPES[name][0])()
    group = stage_group(context.sizes["pp"])
    context.hooks.around_forward.append(
        lambda: te.autocast(enabled=True, recipe=recipe, amax_reduction_group=group)
    )
    context.cleanup.callback(FP8GlobalStateManager.reset)
    splits = context.sizes["cp"] * context.sizes["tp"]
    # Block scaling gathers quantized shards, which must hold whole blocks.
    tokens = 128 if name == "block" and splits > 1 else 16 if name in ("delayed", "current", "block") else 32
    context.shared(Shapes).width_multiple = tokens * splits
    if name == "delayed":  # it has no scales until it has seen the tensors
        context.shared(Loop).warm_up_passes = _DELAYED_WARM_UP_PASSES


@functools.cache
def stage_group(stages: int) -> dist.ProcessGroup | None:
    """The ranks that run this rank's layers, and so reduce amax together. None is the world. Collective.

    Other stages hold other layers, and are waiting for this one's output when it reduces.
    """
    # The pipeline is the mesh's outermost axis, so a stage's ranks are neighbours.
    return dist.new_subgroups(dist.get_world_size() // stages)[0] if stages > 1 else None


def gathers_packed_input(version: str) -> bool:
    """Whether this release's `all_gather` context parallelism takes packed input."""
    return Version(version).release >= (2, 18)


def installed_version() -> str:
    import transformer_engine

    return transformer_engine.__version__


def choose_attention(context: Context, pinned: str) -> None:
    if pinned:
        for kernel, variable in _KERNEL_VARIABLES.items():
            context.cleanup.callback(_set_variable, variable, os.environ.get(variable))
            _set_variable(variable, str(int(kernel == pinned)))
    _selection()["backend_selection_requires_update"] = True
    context.shared(Loop).kernel = lambda loss: f"te:{selected_kernel()}"


def _set_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value
    _selection()["backend_selection_requires_update"] = True


@functools.cache
def _selection() -> dict[str, Any]:
    """Where Transformer Engine caches its choice of attention kernel."""
    return sys.modules[import_transformer_engine().DotProductAttention.__module__]._attention_backends


def selected_kernel() -> str | None:
    return next((kernel for kernel in _KERNEL_VARIABLES if _selection()[f"use_{kernel}_attention"]), None)
