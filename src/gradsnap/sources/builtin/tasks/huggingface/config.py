"""Checks on a Hugging Face config, made before transformers sees it. Imports no torch."""

from collections.abc import Iterator
from typing import Any

from gradsnap.errors import InputError

_KERNEL_KEYS = ("use_kernels", "kernel_config")


def settings(config: Any) -> Iterator[tuple[str, Any]]:
    """Every key and value, nested ones too."""
    if isinstance(config, dict):
        for name, value in config.items():
            yield name, value
            yield from settings(value)
    elif isinstance(config, list):
        for value in config:
            yield from settings(value)


def refuse_code(config: dict[str, Any], where: str, trusted: bool) -> None:
    if trusted:
        return
    for name, value in settings(config):
        names_kernel = "implementation" in name and ("/" in str(value) or "flash" in str(value))
        if value and (name == "auto_map" or name in _KERNEL_KEYS or names_kernel):
            what = "remote code" if name == "auto_map" else "a kernel from the Hub"
            raise InputError(
                f"The config in {where} asks for {what} ('{name}'). If you trust its author, add "
                f"--trust-remote-code. To use transformers' own class, record with --set {name}=null."
            )


def refuse_huge_counts(config: dict[str, Any], where: str, stored_tensors: int, stored_elements: int) -> None:
    """Some configs build a list for each layer or label as they load, before any model can be sized."""
    for name, value in settings(config):
        layers = name in ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
        limit = max(1000, stored_tensors) if layers else max(100_000, stored_elements // 16)
        if type(value) is int and (layers or name.startswith(("num_", "n_"))) and value > limit:
            raise InputError(
                f"The config in {where} sets {name} to {value:,}, past the limit of {limit:,} for the "
                "weights that are stored. Fetch the golden again, or record it again."
            )
