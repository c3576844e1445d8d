"""`zero1`, `zero2` and `zero3`: a DeepSpeed engine, which also unscales, clips and steps."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun, Unavailable
from gradsnap.golden.manifest import OptimizerSettings
from gradsnap.observe.structure import cast_running_statistics
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.own_optimizer import refuse_muon
from gradsnap.sources.builtin.step import Loop
from gradsnap.sources.builtin.strategies.unused_experts import keep_experts_in_step
from gradsnap.sources.builtin.strategies.zero_checkpoints import (
    UNIVERSAL_FAULTS,
    ZeroCheckpointer,
    needs_converting,
)

# DeepSpeed's own buckets take gigabytes, whatever the model's size.
_LARGEST_BUCKET = 50_000_000


def import_deepspeed(device: str) -> Any:
    try:
        with mock.patch.dict(os.environ, DS_ACCELERATOR=device):
            import deepspeed
    except Exception as error:  # it probes compilers and toolkits, which may be half installed
        raise Unavailable(
            f"deepspeed cannot be imported ({type(error).__name__}: {error}). Install it with: pip install deepspeed"
        ) from None
    if device == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # compiling it can hang; gloo will do
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch computes it on any CPU
    return deepspeed


def features(device: str) -> dict[str, str | None]:
    try:
        import_deepspeed(device)
    except Unavailable as error:
        return {"zero1, zero2, zero3": str(error)}
    return {"zero1, zero2, zero3": None}


def _config(stage: int, context: Context, settings: OptimizerSettings) -> dict[str, Any]:
    # A few buckets, so that a small model too is reduced in parts.
    bucket = min(_LARGEST_BUCKET, 8 * (context.reader.manifest.parameter_count() // 32 + 1))
    buckets = dict.fromkeys(
        ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), bucket
    )
    return {
        "train_micro_batch_size_per_gpu": 1,  # only for its throughput log
        "gradient_clipping": settings.clip,
        "bf16": {"enabled": context.compute_dtype == torch.bfloat16},
        "fp16": {"enabled": context.compute_dtype == torch.float16, "loss_scale": 1},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets},
        "zero_allow_untested_optimizer": True,
        "checkpoint": {"load_universal": needs_converting(context)},
    }


class _Steps:
    """Drives the engine as Accelerate does: told which micro-batch is the last, and stepped only then."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._has_gradients = engine, False

    @contextlib.contextmanager
    def microbatch(self, last: bool) -> Iterator[None]:
        self._engine.set_gradient_accumulation_boundary(last)
        yield

    def backward(self, scaled_loss: Tensor, loss_scale: float) -> None:
        if self._engine.fp16_enabled():
            self._engine.optimizer.override_loss_scale(loss_scale)
        self._engine.backward(scaled_loss / loss_scale, scale_wrt_gas=False)
        self._has_gradients = True

    def step(self) -> None:
        self._engine.step()
        self._has_gradients = False

    def drop_overflow(self) -> None:
        """A pass is repeated only when it overflowed, and then the engine's step just clears the gradients."""
        if self._has_gradients:
            self.step()


def zero(stage: int, model: nn.Module, context: Context) -> nn.Module:
    if context.precision.name == "fp8":
        raise CouldNotRun(f"zero{stage} does not run in fp8 here. Use fsdp2.")
    deepspeed = import_deepspeed(context.device.type)
    # The engine picks its device by this, and ranks may share one.
    context.cleanup.enter_context(mock.patch.dict(os.environ, LOCAL_RANK=str(context.device.index or 0)))
    settings = context.reader.manifest.optimizer or OptimizerSettings()
    if context.shared(Loop).builds_muon:
        raise refuse_muon("ZeRO flattens them")
    cast_running_statistics(model, context.compute_dtype)
    if context.dp_size > 1:
        for holder in keep_experts_in_step(model, context):
            if stage == 2:
                raise CouldNotRun(
                    "ZeRO 2 reduces gradients in the order that they come, and with experts that are modules of their "
                    "own, that differs between ranks. Use zero1, zero3 or fsdp2."
                )
            deepspeed.utils.set_z3_leaf_module(holder, stage == 3)  # gathered whole
    optimizer = context.shared(Loop).build_optimizer(model)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=_config(stage, context, settings))[
        0
    ]
    context.cleanup.callback(engine.destroy)
    if stage == 3 and needs_converting(context):
        context.failure_notes.append(UNIVERSAL_FAULTS)
    steps, loop = _Steps(engine), context.shared(Loop)
    loop.around_microbatch, loop.backward, loop.update = steps.microbatch, steps.backward, steps.step
    loop.optimizer, loop.checkpointer = optimizer, ZeroCheckpointer(stage, engine)
    context.hooks.before_step.append(steps.drop_overflow)
    if context.precision.mixed:
        context.needs.autocast = False
        # The master copies began as copies of the rounded weights.
        loop.before_training.append(lambda: context.load_weights(engine))
    return engine


zero1, zero2, zero3 = (functools.partial(zero, stage) for stage in (1, 2, 3))
