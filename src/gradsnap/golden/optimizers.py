"""The optimizers and schedules that a golden can name. Imports no torch."""

import dataclasses
import math
from typing import Any

from gradsnap.errors import InputError, require_choice
from gradsnap.golden.manifest import OptimizerSettings
from gradsnap.plugins import is_reference

OPTIMIZERS = ("adamw", "sgd", "muon")
CUSTOM = "custom"  # all that a golden says of the user's own, for it never names code
SCHEDULES = ("constant", "linear", "cosine")
_LOOP_SETTINGS = ("name", "clip", "schedule", "warmup")


def rate_factor(settings: OptimizerSettings, steps: int, done: int) -> float:
    """On the learning rate, after `done` of `steps` steps. These are transformers' schedules of the same names."""
    if done < settings.warmup:
        return done / settings.warmup
    progress = min(1.0, (done - settings.warmup) / max(1, steps - settings.warmup))
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return factors[require_choice("schedule", settings.schedule, SCHEDULES)]


def has_schedule(settings: OptimizerSettings) -> bool:
    return settings.schedule != "constant" or settings.warmup > 0


def is_elementwise(settings: OptimizerSettings) -> bool:
    """Whether it is known to treat each element by itself, in the weights' own precision."""
    return settings.name in ("adamw", "sgd")


def code_of(name: Any) -> str | None:
    return name if isinstance(name, str) and is_reference(name) else None


def check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise InputError(f"The optimizer is {name!r}. Name it as 'FILE.py:NAME', or give it to a Case.")
    if not code_of(name):
        require_choice("optimizer", name, (*OPTIMIZERS, "FILE.py:NAME"))


def check_settings(given: dict[str, Any]) -> None:
    for name, value in given.items():
        require_choice("optimizer setting", name, OptimizerSettings.__dataclass_fields__)
        top = 1 if name.startswith("beta") else math.inf
        if name == "name":
            check_name(value)
        elif name == "schedule":
            require_choice(name, value, SCHEDULES)
        elif name == "warmup" and type(value) is not int:
            raise InputError(f"The warm-up is {value!r}. Give a whole number of steps.")
        elif not 0 <= value < top or (name in ("lr", "eps") and not value):
            raise InputError(f"The optimizer's {name} is {value}, which is out of range. Correct it.")


def settle(
    old: OptimizerSettings | None, given: dict[str, Any], steps: int, case_has_own: bool
) -> OptimizerSettings:
    """A new golden's settings. `old` are those of the golden that it is recorded from."""
    if case_has_own and given.get("name") in OPTIMIZERS:
        raise InputError("The case brings its own optimizer. Drop --optimizer, or the case's.")
    if case_has_own or code_of(given.get("name")):
        given = given | {"name": CUSTOM}
    settings = dataclasses.replace(old or OptimizerSettings(), **given)
    if settings.name == CUSTOM and (unused := [name for name in given if name not in _LOOP_SETTINGS]):
        raise InputError(f"Your own optimizer brings its own {unused[0]}. Set it there, and drop it here.")
    if has_schedule(settings) and steps < 2:
        raise InputError("A schedule shows only from the second step on. Record --steps 2 or more.")
    return settings
