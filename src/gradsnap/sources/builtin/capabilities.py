"""What this machine can run, found by trying."""

import importlib
import shutil

import torch
import torch.distributed as dist

from gradsnap.environment import NO_GPU, describe_environment
from gradsnap.golden.task_kinds import TASKS
from gradsnap.sources.builtin.registry import BACKENDS, STRATEGIES

_CODE = [entry.code for table in (BACKENDS, STRATEGIES) for entry in table.values()]
_CODE += [f"{__package__}.tasks.{kind.code}" for kind in TASKS.values()]
# Imported at once, so that ranks fork with them loaded. One that needs more than torch defines `features`.
_MODULES = [importlib.import_module(name) for name in dict.fromkeys(c.partition(":")[0] for c in _CODE if c)]


def capabilities(device: str) -> tuple[dict[str, str], dict[str, str | None]]:
    """The environment, and for each feature what is missing, if anything is."""
    on_gpu = None if device == "cuda" else NO_GPU
    old_gpu = device == "cuda" and torch.cuda.get_device_capability()[0] < 8
    gloo = None if dist.is_gloo_available() else "needs torch with gloo"
    nccl = None if dist.is_nccl_available() else "needs NCCL"
    features = {
        "eager, sdpa; fp32, bf16, fp16, mixed; padded, packed": None,
        "ddp, fsdp2, hsdp, tp, sp, cp, pp, ep on the CPU": gloo,
        f"the same on CUDA ({torch.cuda.device_count()} GPUs)": on_gpu or nccl,
        "tf32": on_gpu or ("needs an Ampere GPU or later" if old_gpu else None),
    }
    for module in _MODULES:
        features |= module.features(device) if hasattr(module, "features") else {}
    compiler = shutil.which("c++") or shutil.which("g++")
    features["--compile"] = None if compiler else "needs a C++ compiler, such as g++"
    return describe_environment(device), features
