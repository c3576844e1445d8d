"""Every built-in strategy, backend and layout, with its options and what it supports. Imports no torch.

`code` is `package.module:NAME`, as a plug-in's is, and one function loads both.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gradsnap.plugins import entry_point_names


@dataclass(frozen=True)
class Option:
    """An axis of the matrix that only some runs have. Its first choice is the default."""

    name: str
    choices: tuple[str, ...]
    help: str
    backend_support: str | None = None  # without it, the option does not apply


@dataclass(frozen=True)
class Strategy:
    code: str | None
    # The mesh axes that no other strategy of the run may claim. Its size goes to the first.
    axes: tuple[str, ...] = ("dp_shard", "dp_replicate")
    options: tuple[Option, ...] = ()
    hybrid: Callable[[Any], bool] = lambda run: False  # whether its ranks split into replicas of shards
    added_later: bool = False  # than the first release, so an installed plug-in may already have its name


@dataclass(frozen=True)
class Backend:
    code: str
    # Any of those, "cp" for its own context parallelism, and "only fp8".
    supports: tuple[str, ...] = ("fp64", "fp8", "recipes")
    kernels: tuple[str, ...] = ()
    attention: str | None = None  # code that names the attention for transformers to build the model with
    options: tuple[Option, ...] = ()
    added_later: bool = False


FP8_RECIPE = Option(
    "fp8_recipe", ("delayed", "current", "block", "mxfp8", "nvfp4"), "How FP8 is scaled", "recipes"
)
_SHARDINGS = ("optim_grads_params", "optim_grads", "optim", "no_shard", "hybrid", "hybrid_optim")
_MFSDP = (
    Option("mfsdp_sharding", _SHARDINGS, "What Megatron-FSDP shards"),
    Option(
        "mfsdp_output", ("unchanged", "list"), "The output that it sees; a list avoids a fault of its own"
    ),
)
_is_hybrid = lambda run: "hybrid" in run.mfsdp_sharding  # noqa: E731
_CP_COMM = Option("cp_comm", ("p2p", "all_gather", "a2a"), "For cp with Transformer Engine", "cp")
_PP_SCHEDULE = Option("pp_schedule", ("gpipe", "1f1b"), "The pipeline's schedule")
_HF, _TE = "gradsnap.sources.builtin.backends.huggingface", ("fused", "flash", "unfused")
_ALONE = ("dp_shard", "dp_replicate", "tp", "cp", "pp", "ep")

STRATEGIES = {
    "single": Strategy(None, _ALONE),
    "ddp": Strategy("gradsnap.sources.builtin.strategies.ddp:ddp", ("dp_replicate",)),
    "fsdp2": Strategy("gradsnap.sources.builtin.strategies.fsdp2:fsdp2", ("dp_shard",)),
    "hsdp": Strategy("gradsnap.sources.builtin.strategies.fsdp2:fsdp2", hybrid=lambda run: True),
    "mfsdp": Strategy("gradsnap.sources.builtin.strategies.mfsdp:mfsdp", ("dp_shard",), _MFSDP, _is_hybrid),
    "fsdp1": Strategy("gradsnap.sources.builtin.strategies.fsdp1:fsdp1", _ALONE, added_later=True),
    "zero1": Strategy("gradsnap.sources.builtin.strategies.zero:zero1", _ALONE, added_later=True),
    "zero2": Strategy("gradsnap.sources.builtin.strategies.zero:zero2", _ALONE, added_later=True),
    "zero3": Strategy("gradsnap.sources.builtin.strategies.zero:zero3", _ALONE, added_later=True),
    "tp": Strategy("gradsnap.sources.builtin.strategies.tp:tp", ("tp",)),
    "sp": Strategy("gradsnap.sources.builtin.strategies.tp:tp", ("tp",)),
    "cp": Strategy("gradsnap.sources.builtin.strategies.cp:cp", ("cp",), (_CP_COMM,)),
    "pp": Strategy("gradsnap.sources.builtin.strategies.pp:pp", ("pp",), (_PP_SCHEDULE,)),
    "ep": Strategy("gradsnap.sources.builtin.strategies.ep:ep", ("ep",)),
}  # fmt: skip
BACKENDS = {
    "eager": Backend(f"{_HF}:huggingface", ("fp64",), (), f"{_HF}:attention"),
    "sdpa": Backend(f"{_HF}:huggingface", ("fp64",), ("math", "flash", "cudnn", "efficient"), f"{_HF}:attention"),
    "flex": Backend(f"{_HF}:huggingface", (), (), f"{_HF}:attention"),
    "flash": Backend(f"{_HF}:huggingface", (), (), f"{_HF}:attention"),
    "te": Backend("gradsnap.sources.builtin.backends.te.faithful:te", ("fp8", "recipes", "cp"), _TE),
    "te-layer": Backend("gradsnap.sources.builtin.backends.te.whole_layer:te_layer", ("fp8", "recipes", "cp"), _TE),
    "liger": Backend("gradsnap.sources.builtin.backends.liger:liger", (), added_later=True),
    "varlen": Backend("gradsnap.sources.builtin.backends.varlen:varlen", (), added_later=True),
    "torchao": Backend("gradsnap.sources.builtin.backends.torchao:torchao", ("fp8", "only fp8"), added_later=True),
}  # fmt: skip
LAYOUTS = {
    "padded": "gradsnap.sources.builtin.tasks.layouts:padded",
    "packed": "gradsnap.sources.builtin.tasks.layouts:packed",
}
_DECLARED = [entry.options for entry in STRATEGIES.values()] + [entry.options for entry in BACKENDS.values()]
OPTIONS = {option.name: option for options in ((FP8_RECIPE,), *_DECLARED) for option in options}
BACKEND_NAMES = [
    name + suffix for name, entry in BACKENDS.items() for suffix in ("", *(f":{k}" for k in entry.kernels))
]


def is_plugged_over(name: str) -> bool:
    """Whether an installed plug-in keeps a name that a built-in strategy or backend has since been given."""
    group, entry = (
        ("strategies", STRATEGIES[name]) if name in STRATEGIES else ("backends", BACKENDS.get(name))
    )
    return entry is not None and entry.added_later and name in entry_point_names(group)


def plugged_over_notes(strategies: Iterable[str], backend: str) -> list[str]:
    used = [(name, "strategy", STRATEGIES[name].code) for name in strategies if name in STRATEGIES]
    used += [(backend, "backend", BACKENDS[backend].code)] if backend in BACKENDS else []
    return [
        f"'{name}' is an installed plug-in's. For the built-in {kind}, write {code}."
        for name, kind, code in used
        if is_plugged_over(name)
    ]


def strategy_named(name: str) -> Strategy:
    """A plug-in takes the place of a data-parallel strategy."""
    return STRATEGIES[name] if name in STRATEGIES and not is_plugged_over(name) else Strategy(name)


def backend_named(name: str) -> Backend:
    return (
        BACKENDS[name.partition(":")[0]]
        if name in BACKEND_NAMES and not is_plugged_over(name)
        else Backend(name)
    )
