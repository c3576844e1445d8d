"""Low-precision arithmetic without the hardware, for one noise probe.

The model really runs in the low dtype, so its fp32 islands stay fp32. Only the kernels that a GPU
accumulates in fp32 are widened, and their results rounded.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from gradsnap.observe.perturb.discontinuities import may_use_winograd
from gradsnap.observe.plan import Probe

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward}
# On a CPU these sum over tokens in the low dtype itself.
TOKEN_SUMS = {aten.native_layer_norm_backward, aten.embedding_dense_backward}
LOW = (torch.bfloat16, torch.float16)
# What a tensor core's truncating sum loses of an fp32 attention result, for each key.
_LOSS_PER_KEY = 2.0**-28
# The relative error of an fp32 convolution by Winograd's algorithm, as NNPACK's measures.
_WINOGRAD_ERROR = 2e-6


class WideAccumulation(TorchDispatchMode):
    def __init__(self, probe: Probe, on_tensor_cores: bool = False) -> None:
        super().__init__()
        self.random, self._on_tensor_cores = random.Random(probe.seed), on_tensor_cores
        self._like_cpu = probe.noise.endswith("@cpu")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        kwargs, family = kwargs or {}, func.overloadpacket
        accumulates = family in PRODUCTS or family in TOKEN_SUMS
        if not accumulates or args[0].dtype not in LOW or "out" in kwargs:
            return func(*args, **kwargs)
        dtype, device = args[0].dtype, args[0].device
        if family in TOKEN_SUMS and self._like_cpu:
            args = tree_map_only(
                Tensor, lambda a: a.to("cpu", dtype if a.is_floating_point() else None), args
            )
            with one_thread():  # each thread has a sum of its own, so one is the worst case
                result = func(*args, **kwargs)
            return tree_map_only(Tensor, lambda a: a.to(device), result)
        widened = (a.float() if isinstance(a, Tensor) and a.dtype == dtype else a for a in args)
        with _in_tf32() if self._on_tensor_cores and device.type == "cuda" else contextlib.nullcontext():
            result = func(*widened, **kwargs)
        # Far below one rounding, yet enough to tip a few, after which all later ones fall afresh.
        nudge = 1 + self.random.uniform(-1, 1) * torch.finfo(dtype).eps / 128
        return tree_map_only(Tensor, lambda a: a.mul_(nudge).to(dtype), result)


class FreshRoundings(WideAccumulation):
    """For an optimizer that computes in a low dtype, as Muon does, whatever the step's precision.

    The reference holds one draw of its roundings. Nearly equal gradients would repeat that draw, and another
    machine or layout would not.
    """

    def __init__(self, probe: Probe, generator: torch.Generator) -> None:
        super().__init__(probe)
        self._generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        dtype: Any = (kwargs or {}).get("dtype")
        narrows = func.overloadpacket is aten._to_copy and dtype in LOW and args[0].dtype == torch.float32
        if narrows and args[0].device.type == self._generator.device.type:
            args = (round_at_random(args[0].contiguous(), dtype, self._generator), *args[1:])
        return super().__torch_dispatch__(func, types, args, kwargs)


@contextlib.contextmanager
def _in_tf32() -> Iterator[None]:
    """TF32 holds any bf16 value, so the products stay exact and their sum fp32's, at several times the speed."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        yield
    finally:
        matmul.allow_tf32 = before


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class TruncatedAttention(TorchDispatchMode):
    """Shrinks fused attention's results, as a GPU's fp32 kernel does by rounding its sums towards zero.

    The backward pass starts from the shrunken output. So the bias adds up over tokens where the true
    gradient cancels, as a key bias's does.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is aten._scaled_dot_product_flash_attention_for_cpu:
            result[0].mul_(1 - _LOSS_PER_KEY * args[1].shape[-2])
        elif func.overloadpacket is aten._scaled_dot_product_flash_attention_for_cpu_backward:
            for gradient in result:
                gradient.mul_(1 - _LOSS_PER_KEY * args[2].shape[-2])
        return result


class RoughConvolutions(TorchDispatchMode):
    """Adds the error of Winograd's algorithm, wherever a library may choose it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is aten.convolution and may_use_winograd(args[1], args[3], args[5], args[8]):
            # A function of each value, so that exact ties and zeros stay so, and recomputation agrees.
            size = result.square().mean().sqrt().clamp(min=1e-30)
            result.add_((result / size * 1e5).sin_().mul_(size * _WINOGRAD_ERROR * 2**0.5))
        return result


def round_at_random(weights: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Stochastic rounding: another draw of the error that rounding the weights leaves."""
    dropped_bits = 16 if dtype == torch.bfloat16 else 13
    bits = torch.empty_like(weights, dtype=torch.int32).random_(2**dropped_bits, generator=generator)
    return bits.add_(weights.view(torch.int32)).bitwise_and_(-(2**dropped_bits)).view(torch.float32)


def quantize(values: Tensor, dtype: torch.dtype, headroom: float) -> Tensor:
    """Through FP8 and back, with one scale for the tensor. `headroom` moves the grid between probes."""
    if not values.numel():
        return values
    wide = values.detach().float()
    scale = torch.finfo(dtype).max * headroom / wide.abs().max().clamp(min=1e-30)
    return (wide * scale).to(dtype).float().div_(scale).to(values.dtype)


class _ThroughFp8(torch.autograd.Function):
    """Quantizes going forward (E4M3), or the gradient coming back (E5M2)."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, headroom: float, on_gradient: bool) -> Tensor:
        ctx.headroom, ctx.on_gradient = headroom, on_gradient
        return values.clone() if on_gradient else quantize(values, torch.float8_e4m3fn, headroom)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        if ctx.on_gradient:
            gradient = quantize(gradient, torch.float8_e5m2, ctx.headroom)
        return gradient, None, None


def emulate_fp8(part: nn.Module, headroom: float) -> set[int]:
    """Hook each matrix product, by module, so that it reaches kernels outside torch's dispatcher.

    Returns the ids of the weights to quantize.
    """

    def through(values: Any, on_gradient: bool) -> Any:
        if isinstance(values, tuple) and values:
            return (through(values[0], on_gradient), *values[1:])
        is_float = isinstance(values, Tensor) and values.is_floating_point()
        return _ThroughFp8.apply(values, headroom, on_gradient) if is_float else values

    quantized = set()
    for module in part.modules():
        matrices = [parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1]
        stays_wide = isinstance(module, nn.Embedding) or "router" in type(module).__name__.lower()
        if matrices and not stays_wide:
            quantized |= set(map(id, matrices))
            module.register_forward_pre_hook(lambda module, args: through(args, False))
            module.register_forward_hook(lambda module, args, output: through(output, True))
    return quantized
