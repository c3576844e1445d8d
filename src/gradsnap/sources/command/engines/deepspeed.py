"""DeepSpeed's engine, by itself or under Accelerate, the Trainer or Lightning."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradsnap.frameworks.deepspeed import loss_scale_of
from gradsnap.sources.command.conditions import CAUTIOUS_LOSS_SCALE
from gradsnap.sources.command.engines.engine import Hooks, Update
from gradsnap.sources.command.patching import after_import, wrap

# Where each of its optimizers keeps the model's own parameters.
_GROUPS = ("bit16_groups", "fp16_groups", "bf16_groups")


def _trained(engine: Any) -> list[Tensor]:
    optimizer = engine.optimizer
    groups = next((vars(optimizer)[name] for name in _GROUPS if name in vars(optimizer)), None)
    return [tensor for group in groups or (g["params"] for g in optimizer.param_groups) for tensor in group]


def install(hooks: Hooks) -> None:
    def create(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        if getattr(engine, "basic_optimizer", None) is not None:  # a frozen reference model has none
            hooks.add_engine(engine, _trained(engine))
            hooks.conditions.reductions.add(engine.communication_data_type)

    def forward(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(engine, "basic_optimizer", None) is not None:
            hooks.conditions.loss_scale = loss_scale_of(engine)
        return original(engine, *args, **kwargs)

    def step(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        update = Update(_trained(engine), engine.optimizer.param_groups, loss_scale_of(engine))
        with hooks.engine_step(update):
            original(engine, *args, **kwargs)
            update.next_loss_scale = loss_scale_of(engine)
            if engine.gradient_clipping():
                update.norm, update.most = engine.get_global_grad_norm(), engine.gradient_clipping()
        if engine.lr_scheduler is not None:  # which the engine has stepped
            hooks.step_scheduler(lambda: None)

    def watch(module: Any) -> None:
        wrap(module.DeepSpeedEngine, "__init__", create)
        wrap(module.DeepSpeedEngine, "forward", forward)
        # `step` itself is called for every micro-batch, and may still have to reduce the gradients.
        wrap(module.DeepSpeedEngine, "_take_model_step", step)

    after_import("deepspeed.runtime.engine", watch)
    after_import(
        "deepspeed.runtime.fp16.loss_scaler", lambda m: wrap(m.DynamicLossScaler, "__init__", _new_scaler)
    )


def _new_scaler(create: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
    create(scaler, *args, **kwargs)
    scaler.cur_scale = min(scaler.cur_scale, CAUTIOUS_LOSS_SCALE)
