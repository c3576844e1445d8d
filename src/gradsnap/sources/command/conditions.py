"""The conditions that a watched script runs under: no dropout, the precision asked for, and shared GPUs."""

import contextlib
import glob
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradsnap.errors import CouldNotRun
from gradsnap.observe.instruments.dropout_rates import note_dropout_call
from gradsnap.observe.perturb.lifting import Lifting
from gradsnap.sources.command.channel import LIFTED_MARK, LOWERED_MARK
from gradsnap.sources.command.patching import after_import, enter_on_every_thread, unwrapped, wrap
from gradsnap.sources.command.sandbox.inside import mark_run_changed

# Lower than a gradient scaler's usual start, which overflows and skips the first steps.
CAUTIOUS_LOSS_SCALE = 1024.0
LOW_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_COMPRESSING_HOOKS = {"bf16_compress_hook": torch.bfloat16, "fp16_compress_hook": torch.float16}
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


@dataclass
class Conditions:
    """Also notes what the script asked for, whether or not it got it."""

    full_precision: bool
    folder: Path
    had_dropout: bool = False
    ran_early: bool = False  # whether a module ran before the first forward pass of training
    autocasts: set[tuple[str, torch.dtype]] = field(default_factory=set)  # device types and dtypes
    casts: set[torch.dtype] = field(default_factory=set)  # that FSDP policies and DDP's hooks name
    reductions: set[torch.dtype] = field(default_factory=set)  # of gradients, where a library was told one
    lifted: set[torch.dtype] = field(default_factory=set)
    lifted_before_training: bool = False
    lifting: Lifting | None = None
    paused: bool = False  # what runs now is gradsnap's own code, or an optimizer's
    tf32: bool = False
    loss_scale: float = 1.0
    loss_is_known: bool = True

    def turn_dropout_off(self) -> None:
        for name in _DROPOUTS:
            wrap(functional, name, self._dropout)
        wrap(functional, "scaled_dot_product_attention", self._attention)

    def install(self) -> None:
        wrap(torch.autocast, "__init__", self._new_autocast)
        wrap(torch.autocast, "__enter__", self._enter_autocast)
        wrap(torch.amp.GradScaler, "__init__", _new_scaler)
        wrap(torch.amp.GradScaler, "scale", self._scale)
        wrap(torch.nn.parallel.DistributedDataParallel, "register_comm_hook", self._new_comm_hook)
        after_import("torch.distributed.fsdp", self._watch_policies)

    def lift(self) -> None:
        self.lifting = lifting = Lifting(self._note_lifted)
        enter_on_every_thread(lifting)
        wrap(torch, "set_default_dtype", lambda set_default, dtype: set_default(lifting.lifted(dtype)))
        wrap(torch.autograd, "_engine_run_backward", lifting.run_backward)

    def _note_lifted(self, dtype: torch.dtype) -> None:
        if not torch.compiler.is_compiling() and dtype not in self.lifted:
            self.lifted.add(dtype)
            mark_run_changed()
            (self.folder / LIFTED_MARK).touch()
            torch.compiler.set_stance("force_eager")  # the compiler would meet dtypes that it was not told

    def start_training(self, lifts_in_training: str) -> None:
        self.lifted_before_training = bool(self.lifted)
        goes_on = {"always": True, "if_low": bool(self.autocasts or self.casts), "never": False}
        if self.lifting is not None and not (self.lifted or goes_on[lifts_in_training]):
            self.lifting.remove()
            self.lifting.paused, self.lifting = True, None

    def pause(self, paused: bool) -> None:
        """Lifting and the watch on draws. An optimizer's own casts are the same for weights of any dtype."""
        self.paused = paused
        if self.lifting is not None:
            self.lifting.paused = paused

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        was_paused = self.paused
        self.pause(True)
        try:
            yield
        finally:
            self.pause(was_paused)

    def _watch_policies(self, fsdp: Any) -> None:
        for kind in (fsdp.MixedPrecisionPolicy, fsdp.MixedPrecision):
            wrap(kind, "__init__", self._new_policy)

    def before_forward(self) -> None:
        # Triton's products follow this flag, and not NVIDIA_TF32_OVERRIDE.
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            self.tf32 = True
            if self.full_precision:
                torch.set_float32_matmul_precision("highest")

    def _note_dropout(self, rate: float, training: bool = True) -> None:
        if rate and training:
            mark_run_changed()
        if rate and not torch.compiler.is_compiling():
            self.had_dropout |= bool(training)
        if rate:
            note_dropout_call(rate, training)

    def _dropout(
        self, call: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        self._note_dropout(p, training)
        return input

    def _attention(self, call: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            self._note_dropout(args[4])
            args = (*args[:4], 0.0, *args[5:])
        else:
            self._note_dropout(kwargs.pop("dropout_p", 0.0))
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        # A tensor subclass, such as `causal_lower_right` makes, compares the function with torch's attribute.
        with unwrapped(functional, "scaled_dot_product_attention", call):
            return call(*args, **kwargs)

    def _new_autocast(
        self,
        create: Any,
        autocast: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if enabled and self.full_precision:
            mark_run_changed()
        create(autocast, device_type, dtype, enabled and not self.full_precision, *args, **kwargs)
        autocast.asked_for = (
            (device_type, dtype or torch.get_autocast_dtype(device_type)) if enabled else None
        )

    def _enter_autocast(self, enter: Any, autocast: Any) -> Any:
        if torch.is_grad_enabled() and getattr(autocast, "asked_for", None):
            self._note_low(self.autocasts, autocast.asked_for)
        return enter(autocast)

    def _note_low(self, noted: set[Any], choice: Any) -> None:
        if choice not in noted:
            noted.add(choice)
            (self.folder / LOWERED_MARK).touch()  # in case the script crashes for want of it

    def _new_policy(
        self,
        create: Any,
        policy: Any,
        param_dtype: Any = None,
        reduce_dtype: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        for dtype in {param_dtype, reduce_dtype} & LOW_DTYPES.keys():
            self._note_low(self.casts, dtype)
        if reduce_dtype or param_dtype:
            self.reductions.add(reduce_dtype or param_dtype)
        create(policy) if self.full_precision else create(policy, param_dtype, reduce_dtype, *args, **kwargs)

    def _new_comm_hook(self, register: Any, wrapper: Any, state: Any, hook: Any) -> None:
        if dtype := _COMPRESSING_HOOKS.get(getattr(hook, "__name__", "")):
            self._note_low(self.casts, dtype)
            self.reductions.add(dtype)
        if not (dtype and self.full_precision):
            register(wrapper, state, hook)

    def _scale(self, scale: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = scale(scaler, *args, **kwargs)
        self.loss_scale = scaler.get_scale()
        return scaled


def _new_scaler(
    create: Any, scaler: Any, device: str = "cuda", init_scale: float = 2.0**16, *args: Any, **kwargs: Any
) -> None:
    create(scaler, device, min(init_scale, CAUTIOUS_LOSS_SCALE), *args, **kwargs)


def skipped_step(step: int) -> CouldNotRun:
    return CouldNotRun(
        f"The gradient scaler skipped step {step}, whose gradients hold NaN or infinity. With --dtype fp32, see "
        "whether that is overflow or a bug."
    )


def share_gpus() -> None:
    """With more ranks than GPUs, present the machine as several. NCCL refuses two ranks on one card of one host."""
    local_size, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 0)), torch.cuda.device_count()
    if "LOCAL_RANK" not in os.environ or not 0 < gpus < local_size:
        return
    host, local_rank = divmod(int(os.environ["LOCAL_RANK"]), gpus)
    if os.environ.get("WORLD_SIZE") == str(local_size):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    os.environ.setdefault("NCCL_HOSTID", f"{os.uname().nodename}-{host}")
    os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(gpus))
    sys.argv[:] = [
        f"{word.partition('=')[0]}={local_rank}"
        if word.startswith(("--local_rank=", "--local-rank="))
        else word
        for word in sys.argv
    ]


def require_working_gpu() -> None:
    """For a run on the CPU, to which many scripts fall back in silence."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.version.cuda and not hidden and glob.glob("/dev/nvidia[0-9]*") and not torch.cuda.is_available():
        raise CouldNotRun(
            "The command trains on the CPU, and this machine has a GPU that torch cannot use. Check the driver with "
            "nvidia-smi, or set CUDA_VISIBLE_DEVICES= to mean the CPU."
        )
