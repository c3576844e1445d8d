"""What the backends that come from other libraries' GPU kernels have in common."""

import importlib
import shlex
from typing import Any

from gradsnap.environment import NO_GPU
from gradsnap.errors import CouldNotRun, Unavailable
from gradsnap.sources.builtin.context import Context


def import_on_gpu(module: str, package: str, device_type: str) -> Any:
    if device_type != "cuda":
        raise Unavailable("This backend needs a CUDA GPU. Run it on one, or choose another.")
    try:
        return importlib.import_module(module)
    except Exception as error:  # one built for another torch raises anything
        raise Unavailable(
            f"{package} cannot be imported ({type(error).__name__}: {error}). "
            f"Install it with: pip install {shlex.quote(package)}"
        ) from None


def import_problem(module: str, package: str, device_type: str) -> str | None:
    try:
        import_on_gpu(module, package, device_type)
    except Unavailable as error:
        return str(error) if device_type == "cuda" else NO_GPU
    return None


def refuse_axes(context: Context, *axes: str) -> None:
    if used := [axis for axis in axes if context.sizes[axis] > 1]:
        raise CouldNotRun(
            f"The {context.run.backend} backend does not run under {used[0]}. Use a data-parallel strategy."
        )
