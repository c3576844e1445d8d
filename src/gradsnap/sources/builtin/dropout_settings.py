"""Turn back on, for one step, the dropout that recording and loading turned off."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from gradsnap.frameworks.walking import named_modules
from gradsnap.golden.unexercised import first_few
from gradsnap.observe.structure import dropout_in_model
from gradsnap.sources.builtin.tasks.huggingface.adapters import with_adapter
from gradsnap.sources.builtin.tasks.huggingface.empty_model import from_config
from gradsnap.sources.builtin.tasks.task import Task


class Setting(NamedTuple):
    owner: Any  # a module, or a config
    attribute: str
    value: float


def recorded_dropout(task: Task) -> dict[str, float]:
    """The golden's settings, each by its path from the reference model."""
    entry = task.reader.manifest.task
    if not entry.config or not entry.dropout:
        return entry.dropout
    config, paths = copy.deepcopy(entry.config), {}
    for name, value in entry.dropout.items():
        *outer, last = name.split(".")
        part = functools.reduce(lambda within, key: within.get(key) or {}, outer, config)
        # Ranks that skip different layers wait for each other, and SpecAugment draws from NumPy's generator.
        if last in part and "layerdrop" not in last and last != "apply_spec_augment":
            part[last] = paths[f"config.{name}"] = value
    # Only the model's own code knows which modules a config's setting goes to.
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        model = from_config(dataclasses.replace(entry, config=config), task.trusted, torch.float32, "eager")
        model = with_adapter(model, entry)
        return paths | dropout_in_model(with_adapter(model, entry))


def find_settings(model: nn.Module, paths: dict[str, float]) -> dict[str, Setting]:
    """Those of `paths` that this model has, under any wrappers."""
    modules, found = dict(named_modules(model)), {}
    for path, value in paths.items():
        name, _, attribute = path.rpartition(".")
        owner: Any = modules.get(name)
        if owner is None and name.partition(".")[0] == "config":
            owner = modules[""]
            for part in name.split("."):
                owner = getattr(owner, part, None)
        if isinstance(getattr(owner, attribute, None), int | float):
            found[path] = Setting(owner, attribute, value)
    return found


def not_turned_on(paths: Iterable[str], found_by_rank: Iterable[Iterable[str]]) -> list[str]:
    """For a report's `unexercised`."""
    found = set().union(*map(set, found_by_rank))
    missing = [path for path in paths if path not in found and not path.startswith("config.")]
    return (
        [f"Dropout stayed off where this model has no such setting: {first_few(missing)}."] if missing else []
    )


@contextlib.contextmanager
def turned_on(settings: Iterable[Setting]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, attribute, value in settings:
            if not (before := getattr(owner, attribute)):  # one that the user has turned on is theirs
                stack.callback(setattr, owner, attribute, before)
                setattr(owner, attribute, value)
        yield
