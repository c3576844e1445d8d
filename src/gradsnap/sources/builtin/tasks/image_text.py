"""Predict each token from those before it, and from an image or a sound that fills some places among them."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gradsnap.observe.calls import IGNORE
from gradsnap.sources.builtin.data.examples import Row
from gradsnap.sources.builtin.tasks import images, media, sounds
from gradsnap.sources.builtin.tasks.labelled import TokenLabelled
from gradsnap.sources.builtin.tasks.task import Batches, BatchOptions
from gradsnap.sources.builtin.tasks.token_batches import BatchMaker

_MARKS = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids", "image_embeds_position_mask")


@dataclasses.dataclass(frozen=True)
class Medium:
    forms: Callable[[Any], Iterable[media.Form]]
    placeholders: tuple[str, ...]  # the settings that may name the token whose places it fills
    around: tuple[tuple[str, ...], tuple[str, ...]]  # and those that name the tokens before and after them

    def candidates(self, model: Any) -> Iterable[media.Form]:
        has_places = media.setting(model.config, *self.placeholders) is not None
        tokens = media.setting(model.config, "latent_query_num") or int(has_places)
        return (dataclasses.replace(form, tokens=tokens) for form in self.forms(model))

    def beside(self, rows: list[Row], model: Any, form: media.Form, maker: BatchMaker) -> dict[str, Tensor]:
        """Every row gets one, so that every rank and micro-batch runs the tower."""
        config, takes = model.config, media.parameters_of(model)
        token = media.setting(config, *self.placeholders) or 0
        before, after = (
            [t] if t is not None and form.tokens > 0 else []
            for t in (media.setting(config, *names) for names in self.around)
        )
        places, joined, starts = before + [token] * form.tokens + after, [], []
        for number, (ids, scored) in enumerate(rows):
            at = min(number % 3, max(0, len(ids) - 2))  # not at one place in every row
            labels = [
                t if keep and n >= at else IGNORE for n, (t, keep) in enumerate(zip(ids, scored, strict=True))
            ]
            joined.append((ids[:at] + places + ids[at:], labels[:at] + [IGNORE] * len(places) + labels[at:]))
            starts.append([at + len(before)])
        batch = maker.padded(joined)
        real = batch["attention_mask"]
        offsets = torch.arange(real.shape[1]) - torch.tensor(starts)
        marks = dict.fromkeys(_MARKS, ((offsets >= 0) & (offsets < form.tokens)).long())
        if config.model_type == "paligemma":  # there it marks the answer, which alone is causal
            marks["token_type_ids"] = (batch["labels"] != IGNORE).cummax(1).values.long()
        marks["image_attention_mask"] = real[..., None]
        if "aspect_ratio_mask" in form.constants:
            marks["cross_attention_mask"] = real[..., None, None] * form.constants["aspect_ratio_mask"]
        marks["qformer_input_ids"] = torch.arange(3, 8).repeat(len(rows), 1)
        batch |= {name: values.clone() for name, values in marks.items() if name in takes}
        return batch | form.rows(len(rows), maker.random)


IMAGE = Medium(
    images.forms,
    ("image_token_id", "image_token_index", "video_token_index"),
    (("vision_start_token_id", "image_start_token_id"), ("vision_end_token_id", "image_end_token_id")),
)
SOUND = Medium(
    sounds.forms, ("audio_token_id", "audio_token_index"), (("audio_bos_token_id",), ("audio_eos_token_id",))
)


class WithMedium(TokenLabelled):
    medium: Medium

    def rows(self, rows: list[Row], model: Any, form: media.Form, maker: BatchMaker) -> dict[str, Tensor]:
        return self.medium.beside(rows, model, form, maker)

    def built_in(self, model: Any, options: BatchOptions) -> Batches:
        short = dataclasses.replace(options, rows=2, max_length=5)
        maker = self.maker(short, causal=True, tokenized=False)
        trial = [Row(ids, [True] * len(ids)) for ids in maker.token_rows()]
        form = media.find_form(
            model, self.medium.candidates(model), lambda f: self.rows(trial, model, f, maker)
        )
        self.reader.manifest.task.flattened = list(form.flattened)
        maker = self.maker(dataclasses.replace(options, rows=options.rows or form.default_rows), causal=True)
        return [self.rows(rows, model, form, maker) for rows in maker.rows_by_step()]


class _BesideText(WithMedium):
    shift, reads_text = 1, True
    sequences = (*TokenLabelled.sequences, *_MARKS, "cross_attention_mask", "image_attention_mask")


class ImageText(_BesideText):
    head, model_types = "ForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"
    medium = IMAGE

    @classmethod
    def preference(cls, config: dict[str, Any], named: bool) -> int | None:
        sees = any(
            value for name, value in config.items() if name in ("vision_config", "vq_config", "patch_size")
        )
        return None if config.get("is_encoder_decoder") or not sees else 3 if named else 1


class AudioText(_BesideText):
    head, model_types = "ForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"
    other_heads = (("ForSpeechSeq2Seq", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"),)
    medium = SOUND

    @classmethod
    def preference(cls, config: dict[str, Any], named: bool) -> int | None:
        hears = any(value for name, value in config.items() if name.startswith("audio_"))
        return None if config.get("is_encoder_decoder") or not hears else 3 if named else 1
