"""The software and hardware under a run, for provenance and for explaining a failure."""

import functools
import os
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from gradsnap.errors import Unavailable, require_choice

NO_GPU = "needs an NVIDIA GPU, its driver and a CUDA build of torch"
# Installing gradsnap upgrades none of these, for that would change the environment under test.
OLDEST = {
    "transformers": "5.6",  # before it, ESM has other rotary tables
    "huggingface_hub": "1.13",  # parse_hf_uri
    "pyarrow": "14",
}
_PACKAGES = (
    "gradsnap",
    "torch",
    "transformers",
    "transformer-engine",
    "megatron-fsdp",
    "megatron-core",
    "flash-attn",
)
_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUBLAS_WORKSPACE_CONFIG")


@functools.cache
def package_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def package_problem(name: str) -> str | None:
    """What is wrong, if a package in `OLDEST` is missing or older."""
    found, oldest = package_version(name), OLDEST[name]
    if found and Version(found).release >= Version(oldest).release:
        return None
    return (
        f"needs {name} {oldest} or later, and this environment has {found or 'none'}. "
        f"Run `pip install '{name}>={oldest}'`, here or in another environment"
    )


def require_package(name: str, feature: str) -> None:
    if problem := package_problem(name):
        raise Unavailable(
            f"{feature} {problem}. Checking a training command with a local golden does not need it."
        )


def choose_device(named: str | None, gpus: int) -> str:
    return require_choice("device", named, ("cpu", "cuda")) if named else "cuda" if gpus else "cpu"


def require_device(device: str, gpus: int) -> None:
    if device == "cuda" and not gpus:
        raise Unavailable("torch sees no CUDA GPU. Check the driver with `snap doctor`, or use --device cpu.")


def missing_for_gpu(device: str, load: Callable[[], object]) -> str | None:
    """What a feature lacks here, if it needs a GPU and the package that `load` imports."""
    problems = [] if device == "cuda" else [NO_GPU]
    try:
        load()
    except Unavailable as error:
        problems.append(str(error))
    return "; ".join(problems) or None


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradsnap"


def describe_environment(device_type: str) -> dict[str, str]:
    import torch

    found = {name: package_version(name) for name in _PACKAGES}
    if device_type == "cuda":
        found |= {name: os.environ.get(name) for name in _VARIABLES}
    found |= {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
    if device_type == "cuda":
        major, minor = torch.cuda.get_device_capability()
        found |= {
            "device": torch.cuda.get_device_name(),
            "gpu_architecture": f"sm_{major}{minor}",
            "cuda": torch.version.cuda,
            "cudnn": str(torch.backends.cudnn.version()),
            "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        }
    else:
        found["device"] = f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    return {name: value for name, value in found.items() if value is not None}


def environment_changes(recorded: dict[str, str], current: dict[str, str]) -> list[str]:
    return [
        f"{name} {recorded.get(name, 'none')} -> {current.get(name, 'none')}"
        for name in {**recorded, **current}
        if recorded.get(name) != current.get(name)
    ]
