"""What gradsnap needs to know about any model: its repeated blocks, and its dropout."""

import contextlib
import re
from typing import Any

import torch
from torch import nn

# Settings that make a training step random, in configs and as module attributes.
RANDOMNESS = re.compile(r"dropout|pdrop|layerdrop|drop_path|drop_prob|drop_rate|jitter")
_NOT_RANDOM = ("token_dropout",)  # ESM's is a fixed rescaling, and part of the model


def is_random_setting(name: str, value: object) -> bool:
    numeric = isinstance(value, int | float) and not isinstance(value, bool)
    return numeric and name not in _NOT_RANDOM and bool(RANDOMNESS.search(name))


def _random_attributes(module: nn.Module) -> dict[str, float]:
    drops = isinstance(module, nn.modules.dropout._DropoutNd) or type(module).__name__ == "StochasticDepth"
    return {
        name: v for name, v in vars(module).items() if is_random_setting(name, v) or (drops and name == "p")
    }


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        for name, value in _random_attributes(module).items():
            setattr(module, name, type(value)(0))


def dropout_in_model(model: nn.Module) -> dict[str, float]:
    """What `disable_dropout` would turn off."""
    found = (
        (prefix, item)
        for prefix, module in model.named_modules()
        for item in _random_attributes(module).items()
    )
    return {f"{prefix}.{name}".lstrip("."): float(value) for prefix, (name, value) in found if value}


def dropout_in_config(config: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """The settings that ask for randomness, named as `--set` names them."""
    found = {prefix + name: float(v) for name, v in config.items() if is_random_setting(name, v) and v}
    for name, value in config.items():
        found |= dropout_in_config(value, f"{prefix}{name}.") if isinstance(value, dict) else {}
    return found


def find_blocks(model: nn.Module) -> tuple[str, nn.ModuleList]:
    """The list of layers that holds the most parameters, with its name. Empty if there is none.

    In a causal language model, a vision or audio tower's do not count.
    """
    causal = any("CausalLM" in type(module).__name__ for module in model.modules())
    towers = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if causal and re.search("Vision|Audio", type(vars(module).get("config")).__name__)
    )
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    lists = [item for item in lists if not item[0].startswith(towers)] or lists
    empty = ("", nn.ModuleList())
    return max(lists, key=lambda item: sum(p.numel() for p in item[1].parameters()), default=empty)


def name_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


class _ReachedBlocks(Exception):
    pass


@torch.no_grad()
def find_prologue(model: nn.Module, input_ids: torch.Tensor) -> list[str]:
    """The modules with parameters that run before the first block. The order of registration does not tell."""
    blocks, found = set(find_blocks(model)[1]), []
    names = {module: name for name, module in model.named_modules()}

    def note(module: nn.Module, args: Any) -> None:
        if module in blocks:
            raise _ReachedBlocks
        if module in names and any(True for _ in module.parameters(recurse=False)):
            found.append(names[module])

    with nn.modules.module.register_module_forward_pre_hook(note), contextlib.suppress(_ReachedBlocks):
        model(input_ids=input_ids)
    return found
