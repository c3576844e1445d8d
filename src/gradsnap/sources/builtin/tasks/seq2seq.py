"""An encoder reads text, an image or a sound, and a decoder predicts text from it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gradsnap.golden.keys import key_of
from gradsnap.observe.calls import IGNORE
from gradsnap.observe.snapshot.layout import RowLayout, TokenLayout
from gradsnap.sources.builtin.data.examples import Row
from gradsnap.sources.builtin.tasks import media
from gradsnap.sources.builtin.tasks.image_text import IMAGE, SOUND, WithMedium
from gradsnap.sources.builtin.tasks.labelled import TokenLabelled
from gradsnap.sources.builtin.tasks.task import Batches, BatchOptions
from gradsnap.sources.builtin.tasks.token_batches import BatchMaker


def padded_labels(rows: list[list[int]]) -> Tensor:
    return pad_sequence([torch.tensor(ids) for ids in rows], batch_first=True, padding_value=IGNORE)


def with_decoder_inputs(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """As transformers' collator adds them. Some models cannot make them from a filler row's blank labels."""
    labels, configs = batch["labels"], (model.config, model.config.get_text_config(decoder=True))
    if "decoder_input_ids" in batch:
        return batch
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return batch | {
            "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels.clone())
        }

    def token(*names: str) -> int:
        found = (getattr(config, name, None) for name in names for config in configs)
        return next((value for value in found if value is not None), 0)

    start = torch.full_like(labels[:, :1], token("decoder_start_token_id", "bos_token_id"))
    ids = torch.cat([start, labels[:, :-1]], 1)
    return batch | {"decoder_input_ids": ids.masked_fill(ids == IGNORE, token("pad_token_id"))}


class Seq2Seq(TokenLabelled):
    head, model_types = "ForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"
    sequences = ("input_ids", "input_values", "input_features", "attention_mask")

    @classmethod
    def preference(cls, config: dict[str, Any], named: bool) -> int | None:
        return None if not config.get("is_encoder_decoder") else 3 if named else 1

    def built_in(self, model: Any, options: BatchOptions) -> Batches:
        maker, batches = self.maker(options), []
        for _ in range(options.steps):
            batch = maker.padded([(ids, ids) for ids in maker.token_rows()])
            # Of another width, so that the two sides' masks cannot be swapped unseen.
            targets = [ids[-max(2, 3 * len(ids) // 4) :] for ids in maker.token_rows()]
            batches.append(batch | {"labels": padded_labels(targets[2:] + targets[:2])})
        return self.completed(model, batches)

    def completed(self, model: Any, batches: Batches) -> Batches:
        return [with_decoder_inputs(model, batch) for batch in batches]

    def layout(self, step: int) -> RowLayout:
        return TokenLayout(self.reader.tensor(key_of("batch", "labels", step)) != IGNORE)

    def lengths(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        real = (batch["labels"] != IGNORE).flip(1).cummax(1).values.sum(1).clamp(min=1)
        decoder = (
            name for name in ("labels", "decoder_input_ids", "decoder_attention_mask") if name in batch
        )
        return super().lengths(batch) | dict.fromkeys(decoder, real)


class _FromMedium(WithMedium, Seq2Seq):
    def rows(self, rows: list[Row], model: Any, form: media.Form, maker: BatchMaker) -> dict[str, Tensor]:
        if form.tokens:  # the encoder reads a prompt too
            inputs = self.medium.beside(rows[::-1], model, form, maker)
        else:
            inputs = form.rows(len(rows), maker.random)
        return with_decoder_inputs(model, inputs | {"labels": padded_labels([row.ids for row in rows])})


class SpeechSeq2Seq(_FromMedium):
    head, model_types = "ForSpeechSeq2Seq", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"
    medium = SOUND


class ImageSeq2Seq(_FromMedium):
    head, model_types = "ForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"
    medium = IMAGE

    @classmethod
    def preference(cls, config: dict[str, Any], named: bool) -> int | None:
        """One that also takes text, as T5Gemma 2 does, is recorded on that."""
        return None if not config.get("is_encoder_decoder") else 2 if named else 0
