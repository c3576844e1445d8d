"""How far along a row a language model's config goes: its windows, chunks and positions. Imports no torch."""

import re
from typing import Any

_POSITION_LIMITS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length")
_WINDOWS = (
    "sliding_window", "sliding_window_size", "attention_window_size", "window_size", "attention_chunk_size",
    "chunk_size", "mamba_chunk_size",
)  # fmt: skip
# These give the width of a window that a token is in the middle of.
_CENTRED_WINDOWS = ("local_attention", "attention_window")
_LAYER_TYPES = {"sliding_window": "sliding", "local_attention": "sliding", "attention_chunk_size": "chunked"}
_AUXILIARY_LOSS = re.compile(r"(aux|z)_loss_(coef|alpha|weight|factor)")
# RoBERTa and ESM count positions from the padding index on.
RESERVED_POSITIONS = 2


def position_limit(config: dict[str, Any]) -> int | None:
    return next((config[name] for name in _POSITION_LIMITS if _is_size(config.get(name))), None)


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0


def windows(config: dict[str, Any]) -> dict[str, int]:
    """For each window or chunk that a row could cross, the longest row that does not."""
    found, limit, layers = {}, position_limit(config), " ".join(map(str, config.get("layer_types") or ()))
    for name in (*_WINDOWS, *_CENTRED_WINDOWS):
        value: Any = config.get(name)
        size = max(filter(_is_size, value if isinstance(value, list) else [value]), default=None)
        unused = (layers and _LAYER_TYPES.get(name, "") not in layers) or (
            name == "sliding_window" and config.get("use_sliding_window") is False
        )
        if size and not unused:
            found[name] = size // 2 + 1 if name in _CENTRED_WINDOWS else size
    return {name: size for name, size in found.items() if limit is None or size < limit - RESERVED_POSITIONS}


def crossing_length(config: dict[str, Any], window: int) -> int:
    """Far enough past the window for its absence to show in bf16, and odd, so that nothing divides it."""
    length, limit = (window + max(16, window // 4)) | 1, position_limit(config)
    return length if limit is None else min(length, limit - RESERVED_POSITIONS)


def uncrossed(config: dict[str, Any], longest: int) -> list[str]:
    return [
        f"No row crosses {name}={config[name]}: the longest has {longest} tokens. Record with --max-length "
        f"{crossing_length(config, size)} and few --rows, or make it smaller with --set."
        for name, size in windows(config).items()
        if longest <= size
    ]


def unreached(config: dict[str, Any], longest: int, offset: int, takes_positions: bool) -> list[str]:
    """A sentence for each part of the config that rows of up to `longest` tokens leave unexercised."""
    found, limit = uncrossed(config, longest), position_limit(config)
    if limit is not None and offset + longest < (room := limit - RESERVED_POSITIONS):
        remedy = f"--position-offset {room - longest}" if takes_positions else f"--max-length {room}"
        found.append(
            f"Positions reach {offset + longest - 1} of the model's {limit}. Record with {remedy} to reach the last."
        )
    return found


def auxiliary_losses(whole: dict[str, Any], recorded: bool) -> list[str]:
    config, prefix = (whole["text_config"], "text_config.") if whole.get("text_config") else (whole, "")
    weights = {n: v for n, v in config.items() if _AUXILIARY_LOSS.search(n) and type(v) in (int, float) and v}
    switch = config.get("output_router_logits") is False
    remedy = f"with --set {prefix}output_router_logits=true" if switch else "a --case whose loss adds it"
    return [
        f"The auxiliary loss ({name}={value:g}) is left out. Record {remedy}."
        for name, value in ({} if recorded else weights).items()
    ]
