"""Megatron-Core's own DDP, FSDP and optimizers."""

from collections.abc import Callable
from typing import Any

import torch

from gradsnap.sources.command.conditions import CAUTIOUS_LOSS_SCALE
from gradsnap.sources.command.engines.engine import Hooks, Update
from gradsnap.sources.command.patching import after_import, wrap


def install(hooks: Hooks) -> None:
    stepping: list[Any] = []

    def create(original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        hooks.add_engine(
            wrapper, [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
        )
        if wrapper.ddp_config.grad_reduce_in_fp32:
            hooks.conditions.reductions.add(torch.float32)
        # Its schedules divide the loss, and then the gradients, in ways that a watcher cannot undo.
        hooks.conditions.loss_is_known = False

    def step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if stepping or not (tensors := hooks.engine_tensors()):  # one optimizer may step another
            return original(optimizer, *args, **kwargs)
        update = Update(tensors, optimizer.param_groups, float(optimizer.get_loss_scale()))
        stepping.append(optimizer)
        with hooks.engine_step(update):
            returned = original(optimizer, *args, **kwargs)
            update.next_loss_scale = float(optimizer.get_loss_scale())
            if optimizer.config.clip_grad:
                update.norm, update.most = returned[1], optimizer.config.clip_grad
        stepping.clear()
        return returned

    def watch_optimizers(module: Any) -> None:
        for kind in (module.ChainedOptimizer, module.MixedPrecisionOptimizer, module.FP32Optimizer):
            wrap(kind, "step", step)

    def watch(module: str, then: Callable[[Any], None]) -> None:
        after_import(f"megatron.core.{module}", then)

    watch(
        "distributed.distributed_data_parallel", lambda m: wrap(m.DistributedDataParallel, "__init__", create)
    )
    watch(
        "distributed.fsdp.mcore_fsdp_adapter", lambda m: wrap(m.FullyShardedDataParallel, "__init__", create)
    )
    watch("optimizer.optimizer", watch_optimizers)
    watch("optimizer.grad_scaler", lambda m: wrap(m.DynamicGradScaler, "__init__", _new_scaler))
    watch(
        "optimizer_param_scheduler", lambda m: wrap(m.OptimizerParamScheduler, "step", hooks.step_scheduler)
    )


def _new_scaler(create: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
    create(scaler, *args, **kwargs)
    scaler._scale.clamp_(max=CAUTIOUS_LOSS_SCALE)
