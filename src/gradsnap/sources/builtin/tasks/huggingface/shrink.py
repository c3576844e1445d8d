"""`--shrink`: a small model of the same architecture, from a config alone."""

import copy
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.errors import InputError
from gradsnap.golden.manifest import TaskEntry
from gradsnap.golden.task_kinds import TASKS
from gradsnap.sources.builtin.tasks.huggingface.empty_model import from_config, make_config
from gradsnap.sources.builtin.tasks.huggingface.shrink_layers import (
    DEPTH,
    LAYERS,
    TOWER_LAYERS,
    shrink_layers,
)
from gradsnap.sources.builtin.tasks.huggingface.shrink_sizes import (
    VOCABULARY,
    WIDTH,
    WINDOW,
    Fields,
    shrink_sizes,
)
from gradsnap.sources.builtin.tasks.huggingface.shrink_towers import (
    is_staged,
    join_towers,
    shrink_inputs,
    shrink_stages,
)

MOST_PARAMETERS = 100_000_000
_TOKEN = r".*(token_id|token_ids|token_index|suppress_tokens)|image_patch_id|(bos|eos|pad|unk|mask)_index"
_SPREADS = ("initializer_range", "init_std")
# With a wide model's 0.02, attention would be even and hide any mistake in it.
_SPREAD = round(WIDTH**-0.5, 2)


def shrink_config(task: TaskEntry, overrides: dict[str, Any], trusted: bool) -> Fields:
    """`task` has every default written out. Sizes that follow from others are left out, to follow again."""
    assert task.config is not None
    fields = _shrink(task.config, make_config(task, trusted), {}, LAYERS, overrides)
    text = fields.get("text_config") or fields
    _fill_in(text, TASKS[task.kind].causal)
    if task.kind in ("image_text", "audio_text"):
        _name_placeholders(fields, task.kind.removesuffix("_text"))
    given = overrides.get("vocab_size") or overrides.get("text_config.vocab_size")
    _renumber_tokens(fields, given or text.get("vocab_size") or VOCABULARY)
    return fields


def _shrink(fields: Fields, config: Any, outer: Fields, least: int, overrides: dict[str, Any]) -> Fields:
    if is_staged(fields):
        return fields | shrink_stages(fields)
    wanted = next((v for name, v in overrides.items() if re.fullmatch(DEPTH, name) and type(v) is int), None)
    small = fields | shrink_layers(fields, least, wanted)
    rope, unchecked = (
        fields.get("rope_parameters") or {},
        getattr(config, "ignore_keys_at_rope_validation", None),
    )
    if "rope_type" in rope and (
        "mrope_section" in (unchecked or ()) or fields.get("model_type") == "paddleocr_vl_text"
    ):
        small["rope_parameters"] = {
            "mrope_section": [3, 3, 2]
        } | rope  # the model's default fits no small head
    small |= shrink_sizes(small, outer)
    small |= shrink_inputs(fields, small)
    small |= {name: _SPREAD for name in _SPREADS if isinstance(fields.get(name), float)}
    if layers := small.get("per_layer_config"):
        small["per_layer_config"] = {layer: own | shrink_sizes(own, fields) for layer, own in layers.items()}
    for name, value in fields.items():
        if isinstance(value, dict) and name in getattr(config, "sub_configs", ()):
            inner = {
                key.removeprefix(f"{name}."): v for key, v in overrides.items() if key.startswith(f"{name}.")
            }
            is_tower = any(re.fullmatch(DEPTH, key) for key in value)
            depth = LAYERS if name in ("text_config", "decoder") else TOWER_LAYERS
            small[name] = _shrink(value, getattr(config, name), {} if is_tower else fields, depth, inner)
    small |= join_towers(fields, small)
    return {name: value for name, value in small.items() if not _follows(name, fields, config)}


def _follows(name: str, fields: Fields, config: Any) -> bool:
    """Whether the config's class computes this width from the others, when it is not given."""
    is_width = type(fields[name]) is int and re.search("dim|size|rank|width|channels|head$|inner", name)
    if not is_width or type(getattr(type(config), name, None)) is int or "window" in name:
        return False
    others = config._decode_special_floats({key: value for key, value in fields.items() if key != name})
    try:
        return bool(type(config)(**others).to_dict().get(name) == fields[name])
    except Exception:  # the class cannot do without it
        return False


def _fill_in(fields: Fields, causal: bool) -> None:
    """What a config may leave open, and training needs."""
    needed = {"vocab_size": VOCABULARY, "decoder_start_token_id": fields.get("bos_token_id") or 0}
    if type(heads := fields.get("num_attention_heads")) is int:
        needed |= {"num_key_value_heads": heads, "head_dim": fields.get("hidden_size", WIDTH) // heads}
    if fields.get("n_routed_experts"):
        needed["num_experts_per_tok"] = 2
    if not causal:
        needed |= {"pad_token_id": 1, "mask_token_id": 2}
    if type(layers := fields.get("num_hidden_layers")) is int:
        needed["mlp_layer_types"] = ["dense"] * layers
    if fields.get("model_type") == "moonshine_streaming":  # its class does not declare it
        fields.setdefault("num_key_value_heads", None)
    if str(fields.get("model_type")).startswith("step3p"):  # it makes a sliding mask, used or not
        needed["sliding_window"] = WINDOW
    if fields.get("languages"):
        needed["default_language"] = fields["languages"][0]
    fields |= {name: value for name, value in needed.items() if fields.get(name, "") is None}
    if causal and fields.get("is_decoder") is False:
        fields["is_decoder"] = True


def _name_placeholders(fields: Fields, medium: str) -> None:
    """Past any vocabulary, so that each is then moved to a free place."""
    unnamed = [
        name
        for name in (f"{medium}_token_id", f"{medium}_token_index", "video_token_index")
        if fields.get(name, "") is None
    ]
    if "position_id_per_seconds" in fields and "vision_start_token_id" not in fields:  # Qwen's Omni reads it
        unnamed.append("vision_start_token_id")
    fields |= {name: 2**40 + number for number, name in enumerate(unnamed)}


def _tables(fields: Fields) -> Iterator[Fields]:
    yield fields
    for value in fields.values():
        if isinstance(value, dict):
            yield from _tables(value)


def _renumber_tokens(fields: Fields, vocabulary: int) -> None:
    """Special tokens move into the vocabulary. Those that were the same still are, and no others."""
    places = [(table, name) for table in _tables(fields) for name in table if re.fullmatch(_TOKEN, name)]
    lists = [table[name] if isinstance(table[name], list) else [table[name]] for table, name in places]
    tokens = {token for tokens in lists for token in tokens if type(token) is int}
    free = itertools.cycle([token for token in range(vocabulary // 2) if token not in tokens] or [0])
    moved = dict(zip(sorted(token for token in tokens if token >= vocabulary), free, strict=False))
    for (table, name), old in zip(places, lists, strict=True):
        new = [moved.get(token, token) for token in old]
        table[name] = new if isinstance(table[name], list) else new[0]


def describe_changes(old: Fields, new: Fields) -> str:
    def changes(old: Fields, new: Fields, prefix: str) -> Iterator[str]:
        for name, value in new.items():
            before = old.get(name)
            if isinstance(value, dict) and isinstance(before, dict):
                yield from changes(before, value, f"{prefix}{name}.")
            elif value != before:
                yield f"{prefix}{name} {shown(before)} -> {shown(value)}"

    def shown(value: Any) -> str:
        long = isinstance(value, list | dict) and len(json.dumps(value)) > 24
        return f"{len(value)} entries" if long else json.dumps(value)

    return f"--shrink gave the model random weights, and changed {', '.join(changes(old, new, '')) or 'no size'}."


def build_small(task: TaskEntry, trusted: bool) -> nn.Module:
    """With seeded random weights."""
    try:
        with torch.device("meta"):
            _require_small(from_config(task, trusted, torch.float32, "eager"))
        model = from_config(task, trusted, torch.float32, "eager")
    except InputError:
        raise
    except Exception as error:
        raise no_step(task, error, True) from None
    return stir(model)


def build_shrunk(task: TaskEntry, trusted: bool, batch: dict[str, Tensor]) -> nn.Module:
    """A language model. A copy takes a step first, so that sizes that clash get a clear message."""
    model = build_small(task, trusted)
    try:
        inputs = {name: values[:2] for name, values in batch.items() if name != "labels"}
        trial: Any = copy.deepcopy(model).train()
        trial.config.get_text_config().use_cache = False
        logits = trial(**inputs)["logits"]
        if logits.shape[:2] != inputs["input_ids"].shape:
            raise ValueError(f"its logits, of shape {list(logits.shape)}, are not one for each token")
        logits.sum().backward()
    except Exception as error:
        raise no_step(task, error, True) from None
    return model


def no_step(task: TaskEntry, error: Exception, shrunk: bool, data: str | None = None) -> InputError:
    reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    name = (task.config or {}).get("model_type")
    subject = f"--shrink made a '{name}' that" if shrunk else f"This '{name}'"
    batch = "" if TASKS[task.kind].tokens else f"{'correct the' if data else 'give a batch with'} --data, "
    return InputError(
        f"{subject} cannot take a training step{f' on {data}' if data else ''} ({reason}). Correct its config with "
        f"--set NAME=VALUE, {batch}or record it with --case FILE.py:NAME."
    )


def _require_small(model: nn.Module) -> None:
    if (count := sum(parameter.numel() for parameter in model.parameters())) > MOST_PARAMETERS:
        name, largest = max(model.named_parameters(), key=lambda item: item[1].numel())
        raise InputError(
            f"--shrink left {count:,} parameters, over its limit of {MOST_PARAMETERS:,}. The largest is {name}, "
            f"of shape {list(largest.shape)}. Lower the sizes behind it with --set NAME=VALUE."
        )


@torch.no_grad()
def stir(model: nn.Module) -> nn.Module:
    """A gate or projection that starts at zero hides every gradient behind it, and equal values hide a swap."""
    for module in model.modules():  # some start these near zero, where each layer shrinks the signal
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine:
            module.weight.fill_(1)
    for parameter in model.parameters():
        if parameter.ndim < 2 or (parameter.numel() and (parameter == parameter.flatten()[:1]).all()):
            parameter.add_(torch.randn_like(parameter), alpha=_SPREAD)
    return model
