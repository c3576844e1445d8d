"""LoRA adapters, through PEFT. They are put into the model itself, so it keeps its class and its blocks."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradsnap.errors import InputError, Unavailable
from gradsnap.golden.manifest import TaskEntry

_CONFIG = "adapter_config.json"
# Only these reach PEFT from a golden. Others name modules to import, or files to read.
_STRUCTURE = (
    "r", "lora_alpha", "lora_dropout", "target_modules", "target_parameters", "exclude_modules", "fan_in_fan_out",
    "bias", "lora_bias", "use_rslora", "use_dora", "modules_to_save", "layers_to_transform", "layers_pattern",
    "rank_pattern", "alpha_pattern", "trainable_token_indices", "ensure_weight_tying",
)  # fmt: skip
# These decide only where the weights come from, and a golden holds those.
_PROVENANCE = (
    "task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode",
    "init_lora_weights", "loftq_config", "eva_config", "corda_config", "lora_ga_config",
)  # fmt: skip
_HEADS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
# B's size beside A's. At zero, A would have no gradient.
_B_SHARE = 0.5


def _peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise Unavailable(f"An adapter needs PEFT ({error}). Install it with: pip install peft") from None
    return peft


def is_adapter(model: str | None) -> bool:
    return model is not None and Path(model, _CONFIG).is_file()


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Save the adapter again.") from None


def base_of(folder: str) -> tuple[str, str | None, dict[str, Any]]:
    """The model that an adapter was trained on, its revision, and the settings that give it the adapter's head."""
    path = Path(folder, _CONFIG)
    fields = _read_config(path)
    if fields.get("peft_type") != "LORA":
        raise InputError(
            f"{path} describes {fields.get('peft_type')}, not LoRA. Record it with --case FILE.py:NAME."
        )
    if not (base := fields.get("base_model_name_or_path")) or not isinstance(base, str) or is_adapter(base):
        raise InputError(
            f"{path} names no plain model as base_model_name_or_path. Write its name or folder there."
        )
    head = _HEADS.get(str(fields.get("task_type")))
    return (
        base,
        None if Path(base).is_dir() else fields.get("revision"),
        {"architectures": [head]} if head else {},
    )


def add_adapter(model: nn.Module, task: TaskEntry, source: int | str, random: bool) -> None:
    """For a new golden. `source` is a rank, or an adapter's folder, whose weights are used unless `random`."""
    peft = _peft()
    try:
        if isinstance(source, int):
            config = peft.LoraConfig(r=source, lora_alpha=2 * source, target_modules="all-linear")
        else:
            config = peft.LoraConfig.from_peft_type(**_read_config(Path(source, _CONFIG)))
            config.inference_mode = False
        plain = peft.LoraConfig().to_dict()
        for name, value in config.to_dict().items():
            if name not in (*_STRUCTURE, *_PROVENANCE) and value != plain[name]:
                raise InputError(
                    f"The adapter sets {name}, which a golden cannot hold. Record it with --case FILE.py:NAME."
                )
        _inject(config, model)
        if isinstance(source, int) or random:
            _move_off_zero(model)
        else:
            _load(model, source)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        reason = " ".join(str(error).split())
        raise InputError(
            f"PEFT cannot put the adapter into {task.model}: {reason} Check that they go together."
        ) from None
    fields = ((name, getattr(config, name)) for name in _STRUCTURE)
    task.adapter = {
        name: sorted(value) if isinstance(value, set) else value
        for name, value in fields
        if value != plain[name] or name in ("r", "lora_alpha")
    }


def with_adapter(model: nn.Module, task: TaskEntry) -> nn.Module:
    """The golden's adapter, if it has one, without its weights."""
    if task.adapter is not None:
        fields = {name: value for name, value in task.adapter.items() if name in _STRUCTURE}
        _inject(_peft().LoraConfig(**fields, init_lora_weights=False), model)
    return model


def _inject(config: Any, model: nn.Module) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which PEFT corrects for each layer
        _peft().inject_adapter_in_model(config, model)


@torch.no_grad()
def _move_off_zero(model: nn.Module) -> None:
    """Both factors as PEFT would start A, so that the adapter changes each layer's output by a fair share."""
    for name, parameter in model.named_parameters():
        if ".lora_" in name and not parameter.any():
            parameter.uniform_(-1, 1).mul_(_B_SHARE * len(parameter) ** -0.5)


def _load(model: nn.Module, folder: str) -> None:
    peft = _peft()
    if not any(Path(folder).glob("adapter_model.*")):
        raise InputError(
            f"{folder} has no adapter_model.safetensors. Save the adapter again, or add --shrink."
        )
    saved = peft.load_peft_weights(folder, "cpu")
    result = peft.set_peft_model_state_dict(
        model, {name.removeprefix("base_model.model."): v for name, v in saved.items()}
    )
    if unfit := [*result.unexpected_keys, *(name for name in result.missing_keys if ".lora_" in name)]:
        raise InputError(
            f"The weights in {folder} do not fit its config and base model, first {unfit[0]}. Check them."
        )
