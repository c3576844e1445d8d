"""The forms in which transformers' models take a sound: a waveform, or frames of features."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from gradsnap.sources.builtin.tasks.media import Form, parameters_of, setting

_FRAMES = 37  # about as many as the encoder's layers then see
_FEATURES = (
    "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim", "feature_size",
    "input_feat_size",
)  # fmt: skip
_MASKS = ("input_features_mask", "feature_attention_mask", "padding_mask")


def tower_of(config: Any) -> Any:
    tower = setting(config, "audio_config", "encoder_config", "encoder")
    return config if tower is None else tower


def forms(model: Any) -> Iterator[Form]:
    """Beside text, all sounds are as long, so that each fills as many of its places."""
    takes, tower = parameters_of(model), tower_of(model.config)
    beside_text = "input_ids" in takes

    def of(name: str, shape: tuple[int, ...], time: int, uneven: bool = True) -> Iterator[Form]:
        masks = [mask for mask in _MASKS if mask in takes][:1]
        if beside_text or not uneven:
            yield Form({name: shape})
            for mask in masks:
                yield Form({name: shape}, {mask: torch.ones(shape[time], dtype=torch.long)})
        else:
            yield Form({name: shape}, mask=((*masks, "attention_mask")[0], time))

    if "input_values" in takes:
        strides = setting(tower, "conv_stride")
        samples = _FRAMES * (math.prod(strides) if strides else 384) * (setting(tower, "squeeze_factor") or 1)
        yield from of("input_values", (-(-samples // 80) * 80,), 0)
        yield from of("input_values", (1, samples), 1)
    if "input_features" in takes:
        features = setting(tower, *_FEATURES) or setting(tower, "hidden_size", "d_model")
        if (
            fixed := setting(tower, "max_source_positions")
            if not setting(tower, "conv_kernel_sizes")
            else None
        ):
            yield from of("input_features", (features, 2 * fixed), 1, uneven=False)  # Whisper's
        frames = _FRAMES * (setting(tower, "subsampling_factor") or 4)
        chunk = 2 * (setting(tower, "n_window") or 8)
        yield from of("input_features", (features, -(-frames // chunk) * chunk), 1) if beside_text else ()
        for stacked in dict.fromkeys([1, setting(tower, "num_stacked_frames") or 4]):
            yield from of("input_features", (frames, stacked * features), 0)
