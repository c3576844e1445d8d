"""`--shrink`, for a config's widths, heads, experts, windows and vocabulary. A setting's name gives its kind."""

import re
from typing import Any

Fields = dict[str, Any]

# Eight heads of 16, so that four ranks can split grouped heads too, and fused kernels take them.
WIDTH, HEADS, HEAD_WIDTH = 128, 8, 16
INNER_WIDTH, VOCABULARY = 192, 256
WINDOW = 16  # a quarter of the built-in batch's longest row

_WIDTH_NAMES = ("hidden_size", "d_model", "n_embd", "emb_dim", "dim", "embedding_dim", "embed_dim")
_HEADS = r"(?!index).*(heads|n_head|num_query_groups)"
_KEY_HEADS = r"key_value_heads|kv_heads|kv_n_heads|key_heads|query_groups"
_HEAD_WIDTH = r".*(head_?dim|head_size|d_head|dim_head|d_kv|kv_channels)"
# The first pattern that matches a whole name gives the most that it may be.
_LIMITS = {
    r"chunk_size_(feed_forward|lm_head)|max_window_layers|.*multiple.*|n_window.*|\w+tokenizer_chunk_size": None,
    r"chunk_right_context": WINDOW // 2,
    r".*(qk_rope_head_dim)": HEAD_WIDTH // 2,
    r"(.*qk_nope|(.*_)?v)_head_dim": HEAD_WIDTH,
    r"index\w*_head_dim": 2 * HEAD_WIDTH,  # it holds the rotary part of the widest head
    r".*vocab(_size\w*)?|vocab_offset|codebook_size|num_embeddings": VOCABULARY,
    r".*(per_tok|per_token|moe_top_?k|moe_k|top_k_experts)|index_num_heads": 2,
    r".*shared_experts|topk_group|n_group|num_expert_group": 2,
    r".*experts|zero_expert_num": 8,
    r"(mamba_)?n_?groups|o_groups": 4,
    r"index_(topk_blocks|block_size)": 4,
    r".*(window|chunk_?size|chunk_length|local_attention)(_size|_len)?|index_topk|indexer_budget|context_size": WINDOW,
    r".*(state_size|d_state|_rank|lowrank|per_layer_input)": 32,
    r".*(moe|expert|shared)\w*(intermediate|hidden|latent)_size": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|feed_forward_size)(_mlp)?": INNER_WIDTH,
    r"d_?ff|dim_ff|[dn]_inner|hidden_dim|mlp_dim": INNER_WIDTH,
    r".*(hidden_size|embed_dim|embedding_(size|dim)|emb_(dim|size)|(in|out|input|output|proj)_dim)(_global)?": WIDTH,
    r"projection_(hidden_)?dim|adapter_input_size|codebook_dim|output_proj_dims": WIDTH,
    r"latent_query_num|num_query_tokens": 8,
    r"num_global_layers": 2,
    r"(base|latent)_channels": 32,
    r"d_model|n_embd|dim|lru_width|d_latents|prediction_head_size|\w+_channels?|input_size": WIDTH,
}
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len")
_MOST_POSITIONS = 2048


def shrink_sizes(fields: Fields, outer: Fields) -> Fields:
    """The new value of each size in `fields`. `outer` is the config around it, for the sizes that it lacks."""
    old = outer | fields
    new = {name: _shrink(name, value, old) for name, value in old.items() if type(value) is int and value > 0}
    for name in new:
        if re.fullmatch(_HEAD_WIDTH, name) and not _limit(name):
            new[name] = _head_width(name, old, new)
    _keep_relations(old, new)
    changed: Fields = {name: value for name, value in new.items() if name in fields}
    for name, values in fields.items():
        if isinstance(values, list) and values and all(type(value) is int for value in values):
            changed[name] = [_shrink(name.removesuffix("_per_layer"), value, old) for value in values]
    if isinstance(rates := fields.get("compress_rates"), dict):  # chunks, by kind of layer
        changed["compress_rates"] = {kind: min(rate, WINDOW) for kind, rate in rates.items()}
    if isinstance(rope := fields.get("rope_parameters"), dict):
        changed["rope_parameters"] = _fit_frequencies(rope, _attention_head_width(old | new))
    return changed


def _limit(name: str) -> int | None:
    return next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)), None)


def _shrink(name: str, value: int, old: Fields) -> int:
    if re.fullmatch(_HEADS, name.removesuffix("_per_layer")):
        return _heads(name, value, old)
    if name in _POSITIONS and not old.get("rope_parameters"):  # a table, and perhaps a square mask
        return min(value, _MOST_POSITIONS)
    if name.endswith("experts") and 4 < value < 8:
        return 4
    return min(value, _limit(name) or value)


def _heads(name: str, count: int, old: Fields) -> int:
    queries = _query_heads(name, old) if re.search(_KEY_HEADS, name) else None
    if queries and 1 < count < old[queries]:
        return max(1, _heads(queries, old[queries], {}) // 2)
    return min(HEADS, 1 << count.bit_length() - 1)


def _query_heads(name: str, fields: Fields) -> str | None:
    """The count of heads that belongs with the setting `name`: of the same family, or else attention's."""
    counts = [
        other
        for other, value in fields.items()
        if type(value) is int and re.fullmatch(_HEADS, other) and not re.search(_KEY_HEADS, other)
    ]

    def family(setting: str) -> set[str]:
        return set(re.findall("mamba|linear|swa|encoder|decoder", setting))

    return min(counts, key=lambda other: (family(other) != family(name), len(family(other))), default=None)


def _width_name(fields: Fields) -> str | None:
    return next((name for name in _WIDTH_NAMES if type(fields.get(name)) is int), None)


def _head_width(name: str, old: Fields, new: Fields) -> int:
    """Heads that together were a multiple of the model's width still are."""
    heads, width = _query_heads(name, old), _width_name(old)
    if heads is None or width is None:
        return min(old[name], HEAD_WIDTH)
    ratio = old[name] * old[heads] / old[width]
    multiple = int(ratio) if ratio in (1, 2, 4) else 2 if ratio > 1 else 1
    return min(old[name], multiple * new[width] // new[heads])


def _attention_head_width(fields: Fields) -> int:
    heads, width = _query_heads("", fields), _width_name(fields)
    whole = fields[width] // fields[heads] if heads and width else HEAD_WIDTH
    return fields.get("qk_rope_head_dim") or fields.get("head_dim") or whole


def _keep_relations(old: Fields, new: Fields) -> None:
    """Sizes that the model computes with, and that must agree with others."""
    for name in {"head_dim", "qk_head_dim"} & new.keys():  # latent attention names these widths twice
        parts = [part for part in ("qk_rope_head_dim", "qk_nope_head_dim") if part in new]
        if old[name] == old.get("qk_rope_head_dim"):
            new[name] = new["qk_rope_head_dim"]
        elif len(parts) == 2 and old[name] >= sum(old[part] for part in parts):
            new[name] = sum(new[part] for part in parts)
    if {"embedding_size", "hidden_size"} <= new.keys() and old["embedding_size"] < old["hidden_size"]:
        # So that it is still projected.
        new["embedding_size"] = min(new["embedding_size"], new["hidden_size"] // 2)
    if "rotary_dim" in new:
        share = old["rotary_dim"] / _attention_head_width(old)
        new["rotary_dim"] = max(2, int(share * _attention_head_width(old | new)) // 2 * 2)
    if "query_pre_attn_scalar" in new:
        new["query_pre_attn_scalar"] = _attention_head_width(old | new)
    if {"mamba_d_ssm", "mamba_n_heads", "mamba_d_head"} <= new.keys():
        new["mamba_d_ssm"] = new["mamba_n_heads"] * new["mamba_d_head"]
    if "topk_group" in new and old["topk_group"] < (old.get("n_group") or old.get("num_expert_group") or 0):
        new["topk_group"] = 1  # some group is still left out


def _fit_frequencies(rope: Fields, head_width: int) -> Fields:
    """Lists with an entry for each rotary frequency, or that share the frequencies out."""
    fitted = {name: _fit_frequencies(v, head_width) if isinstance(v, dict) else v for name, v in rope.items()}
    rotary = int(head_width * (rope.get("partial_rotary_factor") or 1))
    if rotary % 2:
        fitted["partial_rotary_factor"] = (rotary + 1) / head_width
    count = (rotary + 1) // 2
    for name in {"short_factor", "long_factor"} & rope.keys():
        fitted[name] = [rope[name][index * len(rope[name]) // count] for index in range(count)]
    if sections := rope.get("mrope_section"):
        earlier = [round(section * count / sum(sections)) for section in sections[:-1]]
        fitted["mrope_section"] = [*earlier, count - sum(earlier)]
    return fitted
