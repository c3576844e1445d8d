"""Build one rank's model: reference, then backend, then strategies, with weights loaded as late as they allow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from gradsnap.errors import CouldNotRun
from gradsnap.observe.snapshot.loading import allocate
from gradsnap.observe.structure import find_blocks
from gradsnap.plugins import load_plugin
from gradsnap.sources.builtin.blockwise import BlockByBlock
from gradsnap.sources.builtin.context import Context, accepts_meta
from gradsnap.sources.builtin.fitting import runs_block_by_block
from gradsnap.sources.builtin.matrix import parse_strategy
from gradsnap.sources.builtin.registry import backend_named, strategy_named
from gradsnap.sources.builtin.tasks.boundaries import offer_boundaries
from gradsnap.sources.builtin.tasks.task import Task

Transform = Callable[[nn.Module, Context], nn.Module]
# The order in which strategies apply. Data parallelism comes last, around all the rest.
_MODEL_AXES = ("cp", "tp", "ep", "pp")


@dataclass
class Blocks:
    """What a backend tells the strategies about the model's blocks."""

    split_by_backend: bool = False  # it does its own tensor and context parallelism
    # Globs of replicated parameters whose gradients tensor parallelism must sum over its ranks.
    partial_gradients: list[str] = field(default_factory=list)
    checkpoint: Callable[..., Any] | None = None  # in place of torch's function


class _Weights:
    loaded = False


def _check_adapter(adapter: dict[str, Any], context: Context) -> None:
    if context.sizes["tp"] > 1 or context.run.backend.partition(":")[0] in ("te", "te-layer"):
        raise CouldNotRun(
            "An adapter does not run under tp, sp or Transformer Engine here. Check that in your own loop."
        )
    if adapter.get("target_parameters") and parse_strategy(context.run.strategy).keys() & {"ep", "fsdp1"}:
        raise CouldNotRun(
            "PEFT adds this adapter to whole parameters, such as stacked experts, and cannot where ep has cut them "
            "or FSDP1 has made them views. Use fsdp2 or ZeRO."
        )


def build_model(task: Task, context: Context) -> nn.Module:
    run, weights = context.run, context.shared(_Weights)
    if adapter := task.reader.manifest.task.adapter:
        _check_adapter(adapter, context)
    attention = task.reader.manifest.task.default_backend
    if choose := backend_named(run.backend).attention:
        attention = load_plugin("backends", choose)(context)
    eager_experts = context.precision.name == "fp64" or run.backend == "eager"
    block_by_block = runs_block_by_block(task, run, context.precision, context.device)
    model = task.build(context.weight_dtype, attention, eager_experts)
    versions = [model]
    if block_by_block:
        ((_, backend),) = _transforms(context)
        versions.append(context.shared(BlockByBlock).build(model, context, backend))
        offer_boundaries(versions, context)
        return versions[-1]
    for name, transform in _transforms(context):
        if not getattr(transform, "accepts_meta", False):
            load_once(model, context)
        model = transform(model, context)
        if not isinstance(model, nn.Module):
            raise CouldNotRun(f"{name} returned {type(model).__name__}. It must return the model.")
        versions.append(model)
        # Weights that the user's code has handled are under test, so only a model left on meta is loaded again.
        weights.loaded &= not any(parameter.is_meta for parameter in model.parameters())
        if weights.loaded and name == run.backend:
            allocate(model, context.device)
    offer_boundaries(versions, context)
    return load_once(model, context)


def load_once(model: nn.Module, context: Context) -> nn.Module:
    if not (weights := context.shared(_Weights)).loaded:
        allocate(model, context.device)
        context.load_weights(model)
        weights.loaded = True
    return model


def _transforms(context: Context) -> list[tuple[str, Transform]]:
    run, homes = context.run, {strategy_named(name).axes[0]: name for name in context.axes}

    def strategies(*names: str | None) -> list[tuple[str, Transform]]:
        codes = ((name, strategy_named(name).code) for name in names if name)
        return [(name, load_plugin("strategies", code)) for name, code in codes if code]

    found = [(run.backend, load_plugin("backends", backend_named(run.backend).code))]
    found += strategies(*map(homes.get, _MODEL_AXES))
    if run.compile:
        found.append(("--compile", _compile))
    if run.checkpointing:
        found.append(("--checkpointing", _checkpoint))
    # What shards also replicates. Context ranks are replicas, if nothing else.
    data_parallel = homes.get("dp_shard") or homes.get("dp_replicate", "ddp" if "cp" in homes else None)
    return found + strategies(data_parallel)


def _own_blocks(model: nn.Module) -> list[tuple[int, nn.Module]]:
    return [(index, block) for index, block in enumerate(find_blocks(model)[1]) if list(block.parameters())]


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
        layers[index] = checkpoint_wrapper(block, checkpoint_fn=context.shared(Blocks).checkpoint)
    return model
