"""`--shrink`, for a config's depth: keep a layer of each kind, and renumber all that names layers."""

import math
import re
from typing import Any

Fields = dict[str, Any]

LAYERS = 4  # one for each of four pipeline stages
TOWER_LAYERS = 2  # so that the language model's blocks are still the largest list of layers
DEPTH = (
    r"(\w+_)?num_hidden_layers|n_layers?|num_(layers|blocks|layers_per_stack)|depth"
    r"|(num_)?(en|de)coder_layers|n_(input|output|recurrent)_layers|num_self_attends_per_block"
)
_LEADING = r"first_k_dense_replace|num_dense_(layers|blocks)|max_window_layers|num_hash_layers"
_TRAILING = r"num_kv_shared_layers"
_PERIOD = r".*(layer_period|layer_interval|every_n_layers|window_pattern|_step|layer_group_size)"
_PER_BLOCK = r".*layers_per_\w*block"
_NUMBER = r".*layer_(start_index|end_index|index_start|index_end)"
_NUMBERS = r".*(_layers|layer_ids|layers?_indices|_idxs|_indexes)"
_MOST_KINDS = 4  # a list with more different values is a schedule, and tells no kinds apart


def shrink_layers(fields: Fields, least: int, wanted: int | None) -> Fields:
    """The new value of each setting that counts or names layers. `wanted` is a depth that the user set."""
    depths = {name: v for name, v in fields.items() if type(v) is int and re.fullmatch(DEPTH, name)}
    listed = (len(v) for name, v in fields.items() if name.endswith("block_type") and isinstance(v, list))
    depth = depths.get("num_hidden_layers") or max([*depths.values(), *listed], default=0)
    if not depth:
        return {}
    traits = {name: trait for name, value in fields.items() if (trait := _trait(name, value, depth))}
    # Depths that add up to the whole are consecutive stretches of it.
    parts = {name: count for name, count in depths.items() if count != depth}
    if sum(parts.values()) == depth:
        owners = [name for name in sorted(parts, key=_stretch_order) for _ in range(parts[name])]
        traits |= {name: [owner == name for owner in owners] for name in parts}
    kept = _choose(list(traits.values()), depth, least, wanted)
    changed: Fields = {name: len(kept) if v == depth else min(v, least) for name, v in depths.items()}
    for name, value in fields.items():
        if name in traits:
            changed[name] = _renumber(name, value, traits[name], kept)
        elif type(value) is int and re.fullmatch(_PERIOD, name) and value > LAYERS:
            changed[name] = LAYERS
            if (offset := name.replace("period", "offset")) != name and offset in fields:
                changed[offset] = fields[offset] * LAYERS // value
        elif type(value) is int and re.fullmatch(_PER_BLOCK, name):  # a named layer may have to start a block
            numbers = [_renumber(n, fields[n], traits[n], kept) for n in traits if re.fullmatch(_NUMBER, n)]
            changed[name] = math.gcd(2, *numbers)
    if "attention_types" in fields and "attention_layers" in changed:  # the same list, run-length coded
        changed["attention_types"] = [[changed["attention_layers"], 1]]
    return changed


def _stretch_order(name: str) -> int:
    return ("output" in name) - ("input" in name)


def _names_layers(name: str, value: Any) -> bool:
    numbers = isinstance(value, list) and all(type(item) is int for item in value)
    return numbers and bool(re.fullmatch(_NUMBERS, name)) and value == sorted(set(value))


def _names_sources(name: str, value: Any) -> bool:
    """A list that gives, for each layer, the layer whose keys it reuses."""
    return "source_layer" in name and isinstance(value, list)


def _trait(name: str, value: Any, depth: int) -> list[Any] | None:
    """What a setting says of each layer, if it tells layers apart."""
    layers = range(depth)
    if _names_layers(name, value):
        return [layer in value for layer in layers]
    if isinstance(value, list) and len(value) == depth and not name.endswith("token_id"):
        return (
            [source == layer for layer, source in enumerate(value)] if _names_sources(name, value) else value
        )
    if name == "per_layer_config" and value:
        by_number = {int(layer): own for layer, own in value.items()}
        return [by_number.get(layer) for layer in layers]
    if type(value) is not int or value < 0:
        return None
    if re.fullmatch(_LEADING, name):
        return [layer < value for layer in layers]
    if re.fullmatch(_TRAILING, name):
        return [layer >= depth - value for layer in layers]
    return [(layer > value) - (layer < value) for layer in layers] if re.fullmatch(_NUMBER, name) else None


def _choose(traits: list[list[Any]], depth: int, least: int, wanted: int | None) -> list[int]:
    telling = [trait for trait in traits if len(set(map(repr, trait))) <= _MOST_KINDS]
    kinds = [repr([trait[layer] for trait in telling]) for layer in range(depth)]
    # The last layer too, for some models insist on its kind.
    needed = [*(kinds.index(kind) for kind in dict.fromkeys(kinds)), depth - 1]
    # Then a second of each kind, since layers of a kind may share weights.
    others = sorted(
        range(depth), key=lambda layer: kinds[:layer].count(kinds[layer]) + (kinds[layer] == kinds[-1])
    )
    order = list(dict.fromkeys([*needed, *others]))
    count = wanted or min(depth, max(least, len(set(needed))))
    return sorted(order[:count]) + [layer % depth for layer in range(depth, count)]


def _renumber(name: str, value: Any, trait: list[Any], kept: list[int]) -> Any:
    own = [trait[layer] for layer in kept]
    if _names_layers(name, value):
        return [layer for layer, named in enumerate(own) if named]
    if _names_sources(name, value):
        sources = [layer for layer in kept if trait[layer]]
        return [kept.index(max(source for source in sources if source <= value[layer])) for layer in kept]
    if isinstance(value, list):
        return own
    if isinstance(value, dict):
        return {str(layer): settings for layer, settings in enumerate(own) if settings}
    return own.count(-1) if re.fullmatch(_NUMBER, name) else sum(own)
