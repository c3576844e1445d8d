"""How a script has set its model up: its config, its modules' plain attributes, its dtypes and its packages."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gradsnap.golden.redaction import harmless_setting
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.records import Setup, StepRecord
from gradsnap.observe.snapshot.pieces import Snapshot

_CONFIGS = ("config", "cfg", "args", "model_args", "hparams")
_PACKAGES = (
    "accelerate",
    "deepspeed",
    "lightning",
    "liger_kernel",
    "peft",
    "timm",
    "torchao",
    "trl",
    "triton",
)
# These say how the work is split or how fast it runs, or repeat a weight's shape.
_LAYOUT = re.compile(
    r"(?i)parallel|rank|world|shard|partition|device|batch|accum|checkpoint|recompute|local|pipeline|stage|fsdp|overlap|reduce"
    r"|(^|_)(tp|pp|dp|cp|ep|sp|vp)(_|$)|_process$|layer_(number|idx|id)$|use_cache|_features$|^training$|seq_len|worker"
    r"|gather_output|vocab_(start|end)|^num_embeddings$|^dump_patches$|^call_super_init$"
)


class ModelSetup(Instrument):
    """It looks before the first step, which may change attributes."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._setup = _describe(modules)

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        if self.step == 1:
            record.setup = self._setup


def _describe(modules: dict[str, nn.Module]) -> Setup:
    """`modules` go by the golden's names. Only values that cannot be secrets are kept."""
    setup: Setup = {}
    configs: set[int] = set()
    for name, module in modules.items():
        found = list(_plain(vars(module), ""))
        for config in filter(None, map(vars(module).get, _CONFIGS)):
            if id(config) not in configs:
                configs.add(id(config))
                found += _plain(
                    config if isinstance(config, dict) else getattr(config, "__dict__", {}), "config."
                )
        tensors = [*module._parameters.items(), *module._buffers.items()]  # TorchScript's are no dicts
        found += [
            (f"{part}.dtype", _text(t.dtype))
            for part, t in tensors
            if t is not None and t.is_floating_point()
        ]
        for setting, value in found:
            setup.setdefault(setting, {}).setdefault(value, []).append(
                "" if setting.startswith("config.") else name
            )
    for package in _PACKAGES:
        version = getattr(sys.modules.get(package), "__version__", None)
        if isinstance(version, str):
            setup[package] = {version: [""]}
    return setup


def _plain(fields: dict[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if (
            not isinstance(name, str)
            or not name.isidentifier()
            or name.startswith("_")
            or _LAYOUT.search(name)
        ):
            continue
        if isinstance(value, dict) and prefix == "config.":
            yield from _plain(value, f"{prefix}{name}.")
        elif isinstance(value, torch.dtype):
            yield prefix + name, _text(value)
        elif (text := harmless_setting(prefix + name, value)) is not None:
            yield prefix + name, text


def _text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
