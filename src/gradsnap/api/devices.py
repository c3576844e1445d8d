"""Which device a command runs on."""

from gradsnap.errors import Unavailable, require_choice


def choose_device(named: str | None, gpus: int) -> str:
    return require_choice("device", named, ("cpu", "cuda")) if named else "cuda" if gpus else "cpu"


def require_device(device: str, gpus: int) -> None:
    if device == "cuda" and not gpus:
        raise Unavailable("torch sees no CUDA GPU. Check the driver with `snap doctor`, or use --device cpu.")
