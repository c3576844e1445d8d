"""The forms in which transformers' models take an image. The names of a model's arguments tell most of it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from gradsnap.sources.builtin.tasks.media import Form, parameters_of, setting

_TOWERS = ("vision_config", "encoder", "vq_config", "visual_config")
_DEFAULT_SIZE = 64  # for a convolutional network, which takes any


def tower_of(config: Any) -> Any:
    tower = setting(config, *_TOWERS)
    return config if tower is None else tower_of(tower)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) else value


def forms(model: Any) -> Iterator[Form]:
    """Those with the row as their first dimension come first, since a user can slice those."""
    found = list(_forms(model))
    yield from found
    for form in found:
        yield dataclasses.replace(form, flattened=form.flattened or tuple(form.shapes))


def _forms(model: Any) -> Iterator[Form]:
    takes, config, tower = parameters_of(model), model.config, tower_of(model.config)
    channels = setting(tower, "num_channels", "in_channels", "in_chans") or 3
    patch = _first(setting(tower, "patch_size", "spatial_patch_size") or setting(config, "patch_size") or 16)
    merging = (
        "spatial_merge_size",
        "merge_size",
        "merge_kernel_size",
        "pooling_kernel_size",
        "downsample_factor",
    )
    merge = _first(setting(tower, *merging) or setting(config, *merging) or 2)
    high, wide = 2 * merge, 3 * merge  # in patches
    count, values = high * wide, channels * patch * patch

    def constants(**all_of_them: Any) -> dict[str, torch.Tensor]:
        return {name: torch.as_tensor(value) for name, value in all_of_them.items() if name in takes}

    if "image_grid_thw" in takes:
        frames = setting(tower, "temporal_patch_size", "patch_temporal") or 1
        grid = constants(image_grid_thw=[1, high, wide], image_merge_sizes=merge)
        patches = [(frames * values,), (values,), (channels, patch, patch), (frames, patch, patch, channels)]
        for shape in dict.fromkeys(patches):
            yield Form({"pixel_values": (count, *shape)}, grid)
        merged = constants(image_grid_thw=[1, high // merge, wide // merge])  # where it counts tokens
        yield Form({"pixel_values": (count // merge**2, merge * patch, merge * patch, channels)}, merged)
    elif "image_grid_hw" in takes:
        yield Form({"pixel_values": (count, values)}, constants(image_grid_hw=[high, wide]))
    elif "flattened_patches" in takes:
        values = setting(tower, "patch_embed_hidden_size")
        numbers = torch.tensor([[1 + y, 1 + x] for y in range(high) for x in range(wide)])
        yield Form({"flattened_patches": (count, values)}, leading=numbers)
    elif "image_token_pooling" in takes:  # one crop, whose patches are pooled four by four
        side = _first(tower.image_size) // patch
        pools = torch.arange(side**2 // 4 * 4).view(-1, 4)
        grid = constants(image_token_pooling=pools, image_grids=[1, len(pools), 0, 0], image_num_crops=1)
        grid |= constants(image_position_ids=[[[x, y] for y in range(side) for x in range(side)]])
        joined = ("pixel_values", "image_token_pooling", "image_position_ids")
        yield Form({"pixel_values": (1, side**2, values)}, grid, joined)
    elif "spatial_shapes" in takes:
        grid = constants(spatial_shapes=[high, wide], pixel_attention_mask=[1] * count)
        yield Form({"pixel_values": (count, values)}, grid)
    elif "image_position_ids" in takes:
        places = constants(image_position_ids=[[x, y] for y in range(high) for x in range(wide)])
        for size in dict.fromkeys([patch, setting(tower, "model_patch_size") or patch]):
            yield Form({"pixel_values": (count, channels * size * size)}, places)
    elif "image_patches" in takes:
        yield Form({"image_patches": (count, values)})
    else:
        size = setting(tower, "image_size", "img_size", "resolution") or setting(config, "image_size")
        high, wide = size if isinstance(size, list | tuple) else [size or _DEFAULT_SIZE] * 2
        any_size = "image_sizes" in takes and setting(tower, "rope_parameters")  # up to a large one
        if any_size:
            high, wide = min(high, 2 * merge * patch), min(wide, 3 * merge * patch)
        name = "pixel_values_images" if "pixel_values_images" in takes else "pixel_values"
        tiles = setting(tower, "max_num_tiles") or 1
        extra = constants(aspect_ratio_ids=[1], aspect_ratio_mask=[[1] + [0] * (tiles - 1)])
        if any_size or setting(config, "image_grid_pinpoints"):
            extra |= constants(image_sizes=[high, wide])
        # One image; a list of one; tiles of one, of which a square image uses two or three; a list of tiles.
        for leading in ((), (1,), (3,), (1, tiles)):
            shapes = {name: (*leading, channels, high, wide)}
            if "high_res_pixel_values" in takes:
                shapes["high_res_pixel_values"] = (channels, *[config.high_res_vision_config.image_size] * 2)
            yield Form(shapes, extra)
        if "pixel_attention_mask" in takes:  # by tile
            yield Form({name: (1, channels, high, wide)}, constants(pixel_attention_mask=[True]))
