"""What this machine can run, found by trying."""

import functools
import shutil
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn.attention import sdpa_kernel

from gradsnap.backends.huggingface import SDPA_KERNELS
from gradsnap.backends.te import runtime
from gradsnap.errors import Unavailable
from gradsnap.run.environment import describe_environment, package_version
from gradsnap.strategies.mfsdp import import_megatron_fsdp

_NO_GPU = "needs an NVIDIA GPU, its driver and a CUDA build of torch"


def capabilities(device: str) -> tuple[dict[str, str], dict[str, str | None]]:
    """The environment, and for each feature what is missing, if anything is."""
    on_gpu = None if device == "cuda" else _NO_GPU

    def both(*problems: str | None) -> str | None:
        return "; ".join(filter(None, problems)) or None

    engine = both(on_gpu, _problem(runtime.import_transformer_engine))
    flash = None if package_version("flash-attn") else "needs: pip install --no-build-isolation flash-attn"
    old_gpu = device == "cuda" and torch.cuda.get_device_capability()[0] < 8
    features = {
        "eager, sdpa; fp32, bf16, fp16, mixed; padded, packed": None,
        "ddp, fsdp2, hsdp, tp, sp, cp, pp, ep on the CPU": None
        if dist.is_gloo_available()
        else "needs torch with gloo",
        f"the same on CUDA ({torch.cuda.device_count()} GPUs)": on_gpu
        or (None if dist.is_nccl_available() else "needs NCCL"),
        "tf32": on_gpu or ("needs an Ampere GPU or later" if old_gpu else None),
        **{f"sdpa:{kernel}": _problem(functools.partial(_attend, kernel, device)) for kernel in SDPA_KERNELS},
        "flex": both(on_gpu, None if package_version("triton") or on_gpu else "needs: pip install triton"),
        "flash, te:flash": both(on_gpu, flash),
        "te, te-layer": engine,
        **{f"fp8 {name}": "needs te" if engine else runtime.recipe_problem(name) for name in runtime.RECIPES},
        "mfsdp": both(on_gpu, _problem(import_megatron_fsdp)),
        "--compile": None
        if shutil.which("c++") or shutil.which("g++")
        else "needs a C++ compiler, such as g++",
    }
    return describe_environment(device), features


def _problem(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except Unavailable as error:
        return str(error)
    return None


def _attend(kernel: str, device: str) -> None:
    heads = torch.zeros(1, 2, 64, 64, device=device, dtype=torch.float16)
    try:
        with sdpa_kernel(SDPA_KERNELS[kernel]):
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    except RuntimeError:
        raise Unavailable("this GPU has no such kernel" if device == "cuda" else _NO_GPU) from None
