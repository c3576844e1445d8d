"""`--shrink`, for what images and sounds pass through: their sizes, stages, and the joints between towers."""

import re
from typing import Any

from gradsnap.sources.builtin.tasks.huggingface.shrink_sizes import WIDTH, Fields

STAGED_IMAGE, PATCHES = 64, 4  # pixels where stages halve them five times, and else patches, along a side
_STAGED = (
    "depths",
    "hidden_sizes",
    "depth_multiplier",
    "width_multiplier",
    "num_block_repeats",
    "patch_stride",
)
_STAGE_DEPTHS = r"depths?|num_block_repeats|n_attn_blocks|stage_num_blocks|stage_numb_of_layers"
_STAGE_WIDTHS = (
    r"(neck_)?hidden_sizes?|embed_dims?|embedding_size|(stage_\w+|stem|stem_out)_channels|groups_width|num_groups"
    r"|projection_dim"
)
_MULTIPLIERS = {
    "depth_multiplier": 0.25,
    "width_multiplier": 0.25,
    "depth_coefficient": 1.0,
    "num_filters": 2,
}
_PICKED_LAYERS = (
    r"vision_feature_layers?|(deepstack_visual|fullatt_block|global_attn)_indexes|intermediate_layers_indices"
    r"|insert_layer_id|word_(timestamp|boundary)_layer"
)
_TOWERS = ("vision_config", "audio_config", "encoder_config")
_SOUND_FRAMES, _SOUND_CHANNELS = 32, 32


def is_staged(fields: Fields) -> bool:
    """Whether it is a pyramid, whose widths and heads are given by stage."""
    return "vocab_size" not in fields and any(isinstance(fields.get(name), list | float) for name in _STAGED)


def _each(value: Any, change: Any) -> Any:
    return [change(item) for item in value] if isinstance(value, list) else change(value)


def _numbers(value: Any) -> list[int]:
    return [item for item in (value if isinstance(value, list) else [value]) if type(item) is int]


def shrink_stages(fields: Fields) -> Fields:
    """Every stage stays, with two blocks at most. Widths fall by one factor, so that they still fit each other."""
    changed: Fields = {name: min(fields[name], most) for name, most in _MULTIPLIERS.items() if name in fields}
    if "conv_layer_strides" not in fields and "block_configs" not in fields:  # those list each block
        depths = (name for name in fields if re.fullmatch(_STAGE_DEPTHS, name) and _numbers(fields[name]))
        most = 3 if "cls_token" in fields else 2  # CvT looks its third stage up among that stage's blocks
        changed |= {name: _each(fields[name], lambda depth: min(depth, most)) for name in depths}
    widths = {name: v for name, v in fields.items() if re.fullmatch(_STAGE_WIDTHS, name) and _numbers(v)}
    sizes = [size for value in widths.values() for size in _numbers(value) if size > 4]  # not the colours
    factor = next((n for n in (8, 4, 2) if all(size % (4 * n) == 0 or size == 32 for size in sizes)), 1)
    if "block_configs" not in fields:
        changed |= {
            name: _each(v, lambda size: size // factor if size > 4 else size) for name, v in widths.items()
        }
    if "out_hidden_size" in fields:
        changed["out_hidden_size"] = min(fields["out_hidden_size"], WIDTH)
    if "width_coefficient" in fields:  # EfficientNet's, whose head is 1280 wide before it
        changed |= {"width_coefficient": 0.25, "hidden_dim": 320}
    if _numbers(fields.get("image_size")):
        changed["image_size"] = _each(fields["image_size"], lambda size: min(size, STAGED_IMAGE))
    if _numbers(fields.get("window_size")):
        changed["window_size"] = _each(fields["window_size"], lambda size: min(size, 2))
    return changed


def shrink_inputs(old: Fields, new: Fields) -> Fields:
    """For a tower of equal layers. `new` has its other sizes."""
    changed: Fields = {}
    patch = max(_numbers(old.get("patch_size")), default=0)
    for name in ("image_size", "img_size"):
        if patch and _numbers(old.get(name)):
            changed[name] = _each(old[name], lambda size: min(size, PATCHES * patch))
    if patch and "num_position_embeddings" in old and "image_size" in changed:
        changed["num_position_embeddings"] = PATCHES**2
    if patch and "window_size" in old:  # in pixels or in patches, and smaller than the image either way
        in_pixels = "spatial_merge_size" in old
        changed["window_size"] = 2 * patch * old["spatial_merge_size"] if in_pixels else 2
    if "num_mel_bins" in old and "max_source_positions" in old:
        changed["max_source_positions"] = min(old["max_source_positions"], _SOUND_FRAMES)
    if isinstance(old.get("conv_dim"), list):
        changed["conv_dim"] = [min(width, _SOUND_CHANNELS) for width in old["conv_dim"]]
    for name in ("num_conv_pos_embeddings", "conv_pos_kernel_size"):
        if name in old:
            changed[name] = min(old[name], 8 - old[name] % 2)
    if "pixel_shuffle_ratio" in old:  # its adapter takes the shuffled patches
        changed["intermediate_size"] = round(new["hidden_size"] / old["pixel_shuffle_ratio"] ** 2)
    if "intermediate_layers_indices" in old:  # those layers' outputs are joined to the last
        changed["vision_output_dim"] = new["hidden_size"] * (
            1 + min(_depth(new), len(old["intermediate_layers_indices"]))
        )
    if "channel_shrink_ratio" in old:  # six coordinates share the width
        changed |= {"hidden_size": 96, "intermediate_size": 192}
    if "coordinate_size" in old:  # four corners and two sides make up the width
        changed |= {"coordinate_size": new["hidden_size"] // 8, "shape_size": new["hidden_size"] // 4}
    # These name layers that are gone, and follow from the depth again.
    changed |= {name: None for name in ("out_features", "out_indices") if "stage_names" in old}
    return changed | _picked_layers(old, _depth(new))


def _depth(fields: Fields) -> int:
    names = ("num_hidden_layers", "depth", "encoder_layers", "num_layers")
    return next((fields[name] for name in names if type(fields.get(name)) is int), 0)


def _picked_layers(fields: Fields, depth: int) -> Fields:
    """Settings that pick some of a tower's layers pick as many different ones as are left."""
    changed: Fields = {}
    for name, value in fields.items():
        if depth and re.fullmatch(_PICKED_LAYERS, name) and _numbers(value):
            if not isinstance(value, list):
                changed[name] = max(-depth, min(value, depth - 1))
            elif name.endswith("attn_indexes") or name.startswith("fullatt"):  # others stay windowed
                changed[name] = [depth - 1]
            else:
                changed[name] = list(range(depth))[-len(value) :]
    return changed


def join_towers(old: Fields, new: Fields) -> Fields:
    """The settings beside the towers that count what those give."""
    changed: Fields = {}
    name = next((name for name in _TOWERS if isinstance(new.get(name), dict)), None)
    if name is None:
        return changed
    before, tower = old[name], new[name]
    changed |= _picked_layers(old, _depth(tower))
    for part, table in new.items():
        if isinstance(table, dict) and part != name and not _depth(table):  # an adapter
            changed[part] = table | _picked_layers(table, _depth(tower))
    side = max(_numbers(tower.get("image_size")), default=0)
    if "image_grid_pinpoints" in old and side:
        changed["image_grid_pinpoints"] = [[side, 2 * side], [2 * side, side], [2 * side, 2 * side]]
    if "mm_tokens_per_image" in old:
        changed["mm_tokens_per_image"] = (PATCHES // 2) ** 2
    if "projector_patch_to_query_dict" in old:
        changed |= {
            "projector_patch_to_query_dict": {str(PATCHES**2): 4},
            "max_value_projector_patch_to_query_dict": 4,
        }
    # Four patches or frames are joined into one token.
    width, joined = tower.get("hidden_size"), 4 * (before.get("hidden_size") or 0)
    if width and old.get("out_hidden_size") == joined:
        changed["out_hidden_size"] = 4 * width
    if width and name == "audio_config" and before.get("intermediate_size") == joined:
        changed[name] = tower | {"intermediate_size": 4 * width}
    if "intermediate_size" in (adaptor := new.get("adaptor_config") or {}):
        changed["adaptor_config"] = adaptor | {"intermediate_size": WIDTH // 4}
    if "hidden_dim" in tower and "encoder_hidden_size" in (new.get("projector_config") or {}):
        changed["projector_config"] = new["projector_config"] | {"encoder_hidden_size": tower["hidden_dim"]}
    return changed
