"""Build one rank's model: reference, then backend, then strategies, with weights loaded as late as they allow."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from gradsnap.backends import huggingface
from gradsnap.backends.te.faithful import te
from gradsnap.backends.te.whole_layer import te_layer
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.run.context import Context, accepts_meta
from gradsnap.run.matrix import BACKENDS, STRATEGIES
from gradsnap.run.plugins import load_plugin
from gradsnap.snapshot.loading import allocate
from gradsnap.strategies.cp import cp
from gradsnap.strategies.ddp import ddp
from gradsnap.strategies.ep import ep
from gradsnap.strategies.fsdp2 import fsdp2
from gradsnap.strategies.mfsdp import mfsdp
from gradsnap.strategies.pp import pp
from gradsnap.strategies.tp import tp
from gradsnap.tasks.structure import find_blocks
from gradsnap.tasks.task import Task

Transform = Callable[[nn.Module, Context], nn.Module]


def assemble(task: Task, context: Context) -> nn.Module:
    eager_experts = context.precision.name == "fp64" or context.run.backend == "eager"
    model = task.build(context.weight_dtype, huggingface.implementation(context), eager_experts)
    loaded = False
    for name, transform in _transforms(context):
        if not loaded and not getattr(transform, "accepts_meta", False):
            loaded = _load(model, context)
        model = transform(model, context)
        if not isinstance(model, nn.Module):
            raise InputError(f"{name} returned {type(model).__name__}. It must return the model.")
        # Weights that the user's code has handled are under test, so only a model left on meta is loaded again.
        loaded = loaded and not any(parameter.is_meta for parameter in model.parameters())
        if loaded and name == context.run.backend:
            allocate(model, context.device)
    if not loaded:
        _load(model, context)
    return model


def _load(model: nn.Module, context: Context) -> bool:
    allocate(model, context.device)
    context.load_weights(model)
    return True


def _transforms(context: Context) -> list[tuple[str, Transform]]:
    run, axes = context.run, context.axes
    family = run.backend.partition(":")[0]
    built_in: dict[str, Transform] = {"te": te, "te-layer": te_layer}
    if run.backend in BACKENDS:
        found = [(run.backend, built_in.get(family, huggingface.huggingface))]
    else:
        found = [(run.backend, load_plugin("backends", run.backend))]
    model_parallel: dict[str, Transform] = {"cp": cp, "tp": tp, "sp": tp, "ep": ep, "pp": pp}
    found += [(name, strategy) for name, strategy in model_parallel.items() if name in axes]
    found += [("--compile", _compile)] * run.compile + [("--checkpointing", _checkpoint)] * run.checkpointing
    if own := [name for name in axes if name not in STRATEGIES]:
        found.append((own[0], load_plugin("strategies", own[0])))
    elif "mfsdp" in axes:
        found.append(("mfsdp", mfsdp))
    elif "fsdp2" in axes or "hsdp" in axes:
        found.append(("fsdp2", fsdp2))
    elif "ddp" in axes or "cp" in axes:
        # DistributedDataParallel takes no DTensor, and the other two add reductions that it would repeat.
        plain = not axes.keys() & {"tp", "sp", "pp", "ep"}
        found.append(("ddp", ddp if plain else accepts_meta(functools.partial(fsdp2, replicate=True))))
    return found


def _own_blocks(model: nn.Module) -> list[tuple[int, nn.Module]]:
    return [
        (index, block)
        for index, block in enumerate(find_blocks(model)[1])
        if any(True for _ in block.parameters())
    ]


@accepts_meta
def _compile(model: nn.Module, context: Context) -> nn.Module:
    """Block by block: one compilation serves them all, and wrappers' hooks stay outside it."""
    context.cleanup.callback(torch.compiler.reset)
    # Past its limit on recompilations, dynamo would fall back to eager in silence.
    context.cleanup.enter_context(
        torch._dynamo.config.patch(recompile_limit=256, fail_on_recompile_limit_hit=True)
    )
    modules: list[Any] = [block for _, block in _own_blocks(model)] or [model]
    for module in modules:
        module.forward = torch.compile(module.forward)
    return model


@accepts_meta
def _checkpoint(model: nn.Module, context: Context) -> nn.Module:
    blocks, layers = _own_blocks(model), find_blocks(model)[1]
    if not blocks:
        raise CouldNotRun("--checkpointing needs a model with an nn.ModuleList of blocks. Drop it.")
    for index, block in blocks:
        layers[index] = checkpoint_wrapper(block, checkpoint_fn=context.hooks.checkpoint)
    return model
