"""What a run is, and how comma lists multiply into a matrix of runs. Imports no torch."""

import dataclasses
import itertools
import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradsnap.errors import InputError, require_choice
from gradsnap.golden.optimizers import check_name
from gradsnap.golden.summary import plural
from gradsnap.plugins import entry_point_names, is_reference
from gradsnap.precision import PRECISIONS
from gradsnap.reports.matrix import LeftOut
from gradsnap.reports.report import option_words
from gradsnap.sources.builtin.registry import (
    BACKEND_NAMES,
    FP8_RECIPE,
    LAYOUTS,
    OPTIONS,
    STRATEGIES,
    backend_named,
    strategy_named,
)

# The first of each is the default.
CHOICES = {"dtype": tuple(PRECISIONS)} | {name: option.choices for name, option in OPTIONS.items()}
_RESUMING = ("resume_after", "resume_strategy", "resume_nproc")
AXES = ("strategy", "nproc", "backend", "dtype", "layout", "accumulate", *OPTIONS, *_RESUMING)
SETTINGS = (
    "device", "case", "compile", "checkpointing", "pack_tokens", "pack_multiple", "trust_remote_code",
    "async_save", "optimizer", "dropout", "block_by_block",
)  # fmt: skip
_MAIN = ("strategy", "nproc", "backend", "dtype", "layout", "device")


@dataclass(frozen=True)
class RunSpec:
    """One run. `Context.run` is this."""

    golden: str
    strategy: str = "single"
    nproc: int = 1
    backend: str = "sdpa"
    dtype: str = "fp32"
    layout: str = "padded"
    accumulate: int = 1
    variants: tuple[tuple[str, str], ...] = ()  # the registry's options that apply, read as attributes
    device: str = "cpu"
    case: str | None = None
    compile: bool = False
    checkpointing: bool = False
    pack_tokens: int | None = None
    pack_multiple: int = 1
    trust_remote_code: bool = False
    resume_after: int | None = None
    resume_strategy: str | None = None
    resume_nproc: int | None = None
    async_save: bool = False
    optimizer: str | None = None  # the code of the user's own
    dropout: bool = False  # this run has it on, and so is not compared with the golden
    block_by_block: bool = False  # even if the model fits the device

    def __getattr__(self, name: str) -> Any:
        if name not in OPTIONS:
            raise AttributeError(name)
        return dict(self.variants).get(name)


class InvalidCombination(Exception):
    """A combination that names no run."""


def parse_strategy(text: str) -> dict[str, int | None]:
    """`fsdp2+tp:2` gives `{"fsdp2": None, "tp": 2}`."""
    axes: dict[str, int | None] = {}
    for part in text.split("+"):
        sized = re.fullmatch(r"(.+):(-?[0-9]{1,9})", part)
        name, size = (sized[1], int(sized[2])) if sized else (part, None)
        if name.partition(":")[0] in STRATEGIES and ":" in name:
            raise InputError(
                f"In strategy '{text}', '{part}' needs a whole number after the colon, as in tp:2."
            )
        if not is_reference(name) and name not in STRATEGIES:
            require_choice("strategy", name, [*STRATEGIES, *entry_point_names("strategies")])
        if name in axes or (size is not None and size < 1):
            raise InputError(f"In strategy '{text}', give '{name}' once, with a size of 1 or more.")
        axes[name] = size
    if list(axes.values()).count(None) > 1:
        raise InputError(
            f"In strategy '{text}', only one axis may have no size. Size the others, as in tp:2."
        )
    for one, other in itertools.combinations(axes, 2):
        if set(strategy_named(one).axes) & set(strategy_named(other).axes):
            raise InputError(f"In strategy '{text}', '{one}' and '{other}' cannot be joined. Drop one.")
    return axes


def strategy_sizes(text: str, nproc: int) -> dict[str, int]:
    axes = parse_strategy(text)
    if "single" in axes and nproc != 1:
        raise InvalidCombination("single runs on 1 rank")
    fixed = math.prod(size for size in axes.values() if size)
    if nproc % fixed or (None not in axes.values() and nproc != fixed):
        raise InvalidCombination(f"it needs {'a multiple of ' if None in axes.values() else ''}{fixed} ranks")
    return {name: size or nproc // fixed for name, size in axes.items()}


def split_list(name: str, value: Any) -> list[Any]:
    """An axis's values, from a comma list, a sequence or one value."""
    items = (
        value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    )
    texts = list(dict.fromkeys(str(item).strip() for item in items))
    if not texts or "" in texts:
        raise InputError(f"{flag(name)} has an empty value. Give a comma list with no gaps.")
    if name in ("nproc", "accumulate", "resume_after", "resume_nproc"):
        if not all(text.isascii() and text.isdigit() and int(text) > 0 for text in texts):
            raise InputError(f"{flag(name)} is '{','.join(texts)}'. Give whole numbers of 1 or more.")
        return [int(text) for text in texts]
    for text in texts:
        if name in ("strategy", "resume_strategy"):
            parse_strategy(text)
        elif name in CHOICES:
            require_choice(flag(name)[2:], text, CHOICES[name])
        else:
            known = BACKEND_NAMES if name == "backend" else list(LAYOUTS)
            if text not in known and (not is_reference(text) or text.partition(":")[0] in known):
                require_choice(name, text, [*known, *entry_point_names(f"{name}s")])
    return texts


def check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None and name in AXES:
            split_list(name, value)
        elif value is not None and name == "device":
            require_choice(name, value, ("cpu", "cuda"))
        elif value is not None and name == "optimizer":
            check_name(value)
        elif value is not None and name.startswith("pack_") and value < 1:
            raise InputError(f"{flag(name)} is {value}. Give 1 or more.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def expand(golden: str, default_backend: str, options: dict[str, Any]) -> tuple[list[RunSpec], list[str]]:
    """The runs that `options` name, and a note for each combination that was left out."""
    check_options(options)
    given = {name: value for name, value in options.items() if value is not None}
    if "resume_after" not in given and (alone := [n for n in (*_RESUMING, "async_save") if given.get(n)]):
        raise InputError(f"{flag(alone[0])} needs --resume-after STEP. Add it, or drop this.")
    lists = {name: split_list(name, given[name]) for name in AXES if name in given}
    lists.setdefault("backend", [default_backend])
    settings = {name: given[name] for name in SETTINGS if name in given}
    runs: dict[RunSpec, None] = {}
    notes: dict[str, None] = {}
    for values in itertools.product(*lists.values()):
        point = dict(zip(lists, values, strict=True))
        variants = tuple((name, point.pop(name)) for name in OPTIONS if name in point)
        run = RunSpec(golden, **point, variants=variants, **settings)
        if "nproc" not in lists:
            fixed = math.prod(size for size in parse_strategy(run.strategy).values() if size)
            run = dataclasses.replace(run, nproc=fixed)
        try:
            runs[_settle(dataclasses.replace(run, dropout=False))] = None
            if run.dropout:
                once: dict[str, Any] = dict.fromkeys(_RESUMING)
                runs[_settle(dataclasses.replace(run, **once, async_save=False))] = None
        except InvalidCombination as reason:
            halves = [run, second_half(run)] if run.resume_after else [run]
            label = " resumed as ".join(f"{r.strategy} on {plural(r.nproc, 'rank')}" for r in halves)
            notes[LeftOut(f"Left out {label} with {run.backend}, {run.dtype}: {reason}.")] = None
    for name in (*OPTIONS, "pack_tokens"):
        if name in given and runs and all(getattr(run, name) is None for run in runs):
            notes[f"{flag(name)} applies to none of the runs of {golden}."] = None
    return list(runs), list(notes)


def second_half(run: RunSpec) -> RunSpec:
    """The layout that loads the checkpoint. It keeps the rank count, unless its strategy fixes another."""
    strategy = run.resume_strategy or run.strategy
    sizes = [1 if name == "single" else size for name, size in parse_strategy(strategy).items()]
    nproc = run.nproc if None in sizes else math.prod(filter(None, sizes))
    return dataclasses.replace(run, strategy=strategy, nproc=run.resume_nproc or nproc)


def _settle(run: RunSpec) -> RunSpec:
    """Keep a variant's option only where it applies."""
    axes = strategy_sizes(run.strategy, run.nproc)
    if run.resume_after:
        after = second_half(run)
        axes |= strategy_sizes(after.strategy, after.nproc)
    backend = backend_named(run.backend)
    if run.dtype == "fp8" and "fp8" not in backend.supports:
        raise InvalidCombination("fp8 needs a Transformer Engine backend, or torchao")
    if run.dtype != "fp8" and "only fp8" in backend.supports:
        raise InvalidCombination(f"{run.backend} runs only with --dtype fp8")
    declared = [*backend.options, *(option for name in axes for option in strategy_named(name).options)]
    if run.dtype == "fp8":
        declared.append(FP8_RECIPE)
    variants = tuple(
        (name, getattr(run, name) or option.choices[0])
        for name, option in OPTIONS.items()
        if option in declared and option.backend_support in (None, *backend.supports)
    )
    run = dataclasses.replace(run, variants=variants)
    return dataclasses.replace(run, pack_tokens=None, pack_multiple=1) if run.layout == "padded" else run


def _changed_options(run: RunSpec) -> Iterator[tuple[str, Any]]:
    """The options beyond the main axes that are not at their default."""
    for option in dataclasses.fields(run):
        if option.name == "variants":
            yield from run.variants
        elif option.name not in ("golden", *_MAIN) and getattr(run, option.name) != option.default:
            yield option.name, getattr(run, option.name)


def run_id(run: RunSpec) -> str:
    main = [run.strategy, f"nproc={run.nproc}", run.backend, run.dtype, run.layout, run.device]
    return " ".join([run.golden.rstrip("/"), *main, *option_words(dict(_changed_options(run)))])


def describe_run(run: RunSpec, rerun_flags: list[str]) -> dict[str, Any]:
    """The fields of a report that say which run it is, and how to make it again."""
    main, options = {name: getattr(run, name) for name in _MAIN}, dict(_changed_options(run))
    words = ["snap", "verify", run.golden]
    for name, value in (main | options).items():
        words += [flag(name)] if value is True else [flag(name), str(value)]
    rerun = shlex.join([*words, *rerun_flags])
    return main | {"id": run_id(run), "golden": run.golden, "options": options, "rerun": rerun}
