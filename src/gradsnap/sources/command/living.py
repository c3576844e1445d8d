"""The modules that a script has made: in which order, and which of them it has called."""

import gc
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradsnap.sources.command.patching import wrap

# Both go by id, since a module need not be hashable.
_numbers: dict[int, int] = {}
_called: set[int] = set()


def number_new_modules() -> None:
    counter = itertools.count()

    def number(make: Callable[..., None], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            _numbers[id(module)] = next(counter)
            _called.discard(id(module))
        make(module, *args, **kwargs)

    for name in ("__init__", "__setstate__"):  # a copy gets only the second
        wrap(nn.Module, name, number)


def note_call(module: nn.Module) -> bool:
    """It counts for all the modules in it. Returns whether it is the first of one that has weights."""
    if id(module) in _called:
        return False
    _called.update(map(id, module.modules()))
    return any(not parameter.is_meta for parameter in module.parameters())


def was_called(module: nn.Module) -> bool:
    """It, or any module in it."""
    return any(id(inner) in _called for inner in module.modules())


def _age(module: nn.Module) -> int:
    """Sorts modules from the oldest on. A wrapper counts as old as what it wraps."""
    return min(_numbers.get(id(inner), -1) for inner in module.modules())


def outermost_modules() -> list[nn.Module]:
    """Those that are in no other, from the oldest on."""
    modules = [
        found
        for found in gc.get_objects()
        if issubclass(type(found), nn.Module) and "_modules" in vars(found)
    ]
    ours = [module for module in modules if type(module).__module__ == "gradsnap.frameworks.walking"]
    ignored = {id(module) for view in ours for module in (view, *view._modules.values())}
    modules = [module for module in modules if id(module) not in ignored]
    children = {id(child) for module in modules for child in module._modules.values()}
    return sorted((module for module in modules if id(module) not in children), key=_age)


def pipeline_stages() -> list[tuple[nn.Module, int]]:
    """The modules that torch's pipelining runs, each with its stage's number."""
    if (library := sys.modules.get("torch.distributed.pipelining.stage")) is None:
        return []
    stages = (found for found in gc.get_objects() if issubclass(type(found), library._PipelineStageBase))
    return [(stage.submod, stage.stage_index) for stage in stages]
