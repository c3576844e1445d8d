"""Put the hooks into torch, and into the libraries that a script may import later."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradsnap.observe.plan import Plan
from gradsnap.sources.command.conditions import share_gpus
from gradsnap.sources.command.engines import deepspeed, megatron
from gradsnap.sources.command.exact_norms import exact_norms
from gradsnap.sources.command.hooks import ScriptHooks
from gradsnap.sources.command.living import number_new_modules
from gradsnap.sources.command.patching import after_import, enter_on_every_thread, unwrapped, wrap
from gradsnap.sources.command.seeds import DrawTwice, seed_by_rank


class _Engine(torch._C._ImperativeEngine):
    """Autograd's engine, whose own class takes no wrapper."""


def install(plan: Plan, folder: Path) -> None:
    hooks = ScriptHooks(plan, folder)
    hooks.conditions.install()
    if not plan.dropout:
        hooks.conditions.turn_dropout_off()
    if plan.lifts:
        hooks.conditions.lift()
    share_gpus()
    number_new_modules()
    seed_by_rank(shift=plan.reseeds or bool(plan.feed and plan.probe and not plan.redraws))
    for mode in filter(None, (DrawTwice() if plan.reseeds else None, hooks.draws, hooks.by_hand)):
        enter_on_every_thread(mode)
    if not plan.dropout:  # compiled code then draws what eager code would, and where it can be seen
        after_import("torch._inductor.config", lambda config: setattr(config, "fallback_random", True))
    hooks.intake.install()
    hooks.graphs.install()
    wrap(
        torch.cuda,
        "make_graphed_callables",
        _ungraphed if plan.probe or plan.traces else hooks.graphs.warm_up,
    )
    after_import(
        "transformer_engine.pytorch.graph", lambda m: wrap(m, "_make_graphed_callables", hooks.graphs.warm_up)
    )
    wrap(torch.optim.Optimizer, "add_param_group", hooks.add_param_group)
    # A global forward hook sees no keyword arguments, and torch.compile would trace it in every module.
    unwatched = functools.partial(_with_call, nn.Module.__call__)
    _wrap_module_calls(hooks.call_module)
    after_import("torch._dynamo.eval_frame", lambda m: wrap(m.OptimizedModule, "_initialize", unwatched))
    wrap(nn.utils.stateless, "_functional_call", hooks.functional_call)
    wrap(torch.autograd, "backward", hooks.backward)
    torch.autograd.Variable._execution_engine = _Engine()
    wrap(_Engine, "run_backward", hooks.run_engine)
    for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "_clip_grads_with_norm_"):
        for owner in (nn.utils, nn.utils.clip_grad):
            if hasattr(owner, name):
                wrap(owner, name, hooks.clip)
    wrap(nn.utils, "get_total_norm", _total_norm)
    after_import(
        "torch.distributed.fsdp", lambda m: wrap(m.FullyShardedDataParallel, "clip_grad_norm_", hooks.clip)
    )
    for engine in (deepspeed, megatron):
        engine.install(hooks)
    for kind in (torch.optim.Optimizer, nn.Module):
        wrap(kind, "zero_grad", hooks.zero_grad)
    wrap(torch.optim.lr_scheduler.LRScheduler, "step", hooks.step_scheduler)
    wrap(torch.amp.GradScaler, "step", hooks.scaler_step)
    wrap(torch.amp.GradScaler, "update", hooks.scaler_update)
    register_optimizer_step_pre_hook(hooks.before_step)
    register_optimizer_step_post_hook(hooks.after_step)


def _wrap_module_calls(around: Callable[..., Any]) -> None:
    """Not with `wrap`: torch's profiler knows a module's call by its code, and crashes unless that has a `self`."""
    original = nn.Module.__call__

    @functools.wraps(original)
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return around(original, self, *args, **kwargs)

    nn.Module.__call__ = call  # type: ignore[method-assign]


def _total_norm(total_norm: Callable[..., Tensor], tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    with exact_norms(tensors):
        return total_norm(tensors, *args, **kwargs)


def _ungraphed(make_graphs: Callable[..., Any], callables: Any, *args: Any, **kwargs: Any) -> Any:
    return callables


def _with_call(call: Callable[..., Any], initialize: Callable[..., None], compiled: nn.Module) -> None:
    """torch.compile starts from the module's own call. From ours, all modules would share one limit on recompiling."""
    with unwrapped(nn.Module, "__call__", call):
        initialize(compiled)
