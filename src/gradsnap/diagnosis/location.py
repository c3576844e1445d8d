"""Where a run first departs from its golden, as plain records."""

import itertools
from dataclasses import dataclass


@dataclass
class Location:
    """What is not known is None."""

    step: int | None = None
    rank: int | None = None
    phase: str | None = None  # start, data, forward, loss, backward, reduction, clipping or update
    module: str | None = None
    operator: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass
class ModuleError:
    """The errors of a module's output and of its input's gradient, over their tolerances. None if not compared."""

    name: str
    class_name: str
    forward: float | None
    backward: float | None


def is_within(name: str, module: str) -> bool:
    """Every name is within the root's, which is empty."""
    return not module or f"{name}.".startswith(f"{module}.")


def common_module(modules: list[str]) -> str:
    """The innermost that holds them all."""
    levels = zip(*(name.split(".") for name in modules), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len({*names}) == 1, levels))
