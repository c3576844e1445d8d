"""What gradsnap needs to know about any model: its repeated blocks, and its dropout."""

import collections
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gradsnap.frameworks.walking import unwrap

# Settings that make a training step random, in configs and as module attributes.
RANDOMNESS = re.compile(
    r"dropout|pdrop|layerdrop|drop_path|drop_prob|drop_rate|drop_connect|stochastic_depth|jitter"
)
_NOT_RANDOM = ("token_dropout",)  # ESM's is a fixed rescaling, and part of the model


def is_random_setting(name: str, value: object) -> bool:
    if name == "apply_spec_augment":  # and not its probabilities, which decide whether a weight exists
        return isinstance(value, bool)
    numeric = isinstance(value, int | float) and not isinstance(value, bool)
    return numeric and name not in _NOT_RANDOM and bool(RANDOMNESS.search(name))


def random_attributes(module: nn.Module) -> dict[str, float]:
    drops = isinstance(module, nn.modules.dropout._DropoutNd) or type(module).__name__ == "StochasticDepth"
    return {
        name: v for name, v in vars(module).items() if is_random_setting(name, v) or (drops and name == "p")
    }


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        for name, value in random_attributes(module).items():
            setattr(module, name, type(value)(0))
        # Speech models read their layer drop and SpecAugment from the config, at each step.
        config = vars(module).get("config")
        if hasattr(config, "model_type"):
            for name, value in dict(vars(config)).items():
                if is_random_setting(name, value) and value:
                    setattr(config, name, type(value)(0))
        if config is not None and hasattr(config, "mask_time_prob"):
            config.apply_spec_augment = False


def dropout_in_model(model: nn.Module) -> dict[str, float]:
    """What `disable_dropout` would turn off."""
    found = (
        (prefix, item)
        for prefix, module in model.named_modules()
        for item in random_attributes(module).items()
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
    lists = [item for item in lists if not any(isinstance(block, nn.ModuleList) for block in item[1])]
    lists = [item for item in lists if not item[0].startswith(towers)] or lists
    empty = ("", nn.ModuleList())
    return max(lists, key=lambda item: sum(p.numel() for p in item[1].parameters()), default=empty)


def find_boundaries(modules: dict[str, nn.Module]) -> list[str]:
    """Of any model's modules, by name: the members of its outermost lists, and the largest parts beside those."""
    lists = {
        name
        for name, m in modules.items()
        if isinstance(unwrap(m), nn.ModuleList | nn.ModuleDict | nn.Sequential)
    }
    around_lists = {name[: dot.start()] for name in lists for dot in re.finditer(r"\.", name)}
    found: list[str] = []
    for name in sorted(modules, key=lambda name: name.split(".")):
        if not name or name in lists or (found and name.startswith(f"{found[-1]}.")):
            continue
        is_whole = name.rpartition(".")[0] in lists or name not in around_lists
        if is_whole and any(True for _ in modules[name].parameters()):
            found.append(name)
    return found


def separable_blocks(model: nn.Module) -> list[nn.Module]:
    """Those that can be sharded by themselves: they share no weight, and their hooks run."""
    uses = collections.Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def is_separable(block: nn.Module) -> bool:
        own = collections.Counter(
            parameter for _, parameter in block.named_parameters(remove_duplicate=False)
        )
        hooked = type(block).__name__ != "SqueezeBertModule"  # its encoder calls `forward` itself
        return hooked and all(uses[parameter] == count for parameter, count in own.items())

    return [block for block in find_blocks(model)[1] if is_separable(block)]


def cast_running_statistics(model: nn.Module, dtype: torch.dtype) -> None:
    """Batch norm refuses statistics of another dtype than its weights."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(dtype) if buffer.is_floating_point() else buffer)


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


@torch.no_grad()
def lists_in_running_order(model: nn.Module, inputs: dict[str, Any]) -> list[tuple[str, nn.ModuleList]]:
    """The outermost lists of blocks, where a block has layers of its own, as a forward pass reaches them."""
    lists: dict[str, nn.ModuleList] = {}
    for name, module in model.named_modules():
        of_blocks = isinstance(module, nn.ModuleList) and any(True for b in module for _ in b.children())
        if of_blocks and not name.startswith(tuple(f"{outer}." for outer in lists)):
            lists[name] = module
    owners, reached = {block: name for name, blocks in lists.items() for block in blocks}, {}

    def note(module: nn.Module, args: Any) -> None:
        if module in owners:
            reached[owners[module]] = lists[owners[module]]

    with nn.modules.module.register_module_forward_pre_hook(note):
        model(**inputs)
    return list(reached.items())


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """For a trial, which must not move a running mean. Batch norm still normalises, or a new model's signal dies."""
    modes = {module: module.training for module in model.modules()}
    norms = [m for m in modes if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.track_running_stats]
    model.eval()
    for norm in norms:
        norm.training, norm.track_running_stats = True, False
    try:
        yield
    finally:
        for norm in norms:
            norm.track_running_stats = True
        for module, training in modes.items():
            module.training = training
