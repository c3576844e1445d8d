"""Speech recognition by connectionist temporal classification: an output for each frame, and no alignment."""

import random
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradsnap.errors import InputError
from gradsnap.observe.snapshot.layout import RowLayout, TokenLayout
from gradsnap.sources.builtin.tasks import media, sounds
from gradsnap.sources.builtin.tasks.labelled import Labelled
from gradsnap.sources.builtin.tasks.seq2seq import padded_labels
from gradsnap.sources.builtin.tasks.task import Batches, BatchOptions


class _Frames(TorchFunctionMode):
    """Sees how many frames of each row the model gives to its loss."""

    lengths: list[int]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.ctc_loss:
            self.lengths = args[2].tolist()
        return func(*args, **(kwargs or {}))


def _frames(model: Any, batch: dict[str, Tensor]) -> list[int]:
    with torch.no_grad(), _Frames() as frames:
        model(**batch)
    return frames.lengths


class CTC(Labelled):
    head, model_types = "ForCTC", "MODEL_FOR_CTC_MAPPING_NAMES"
    sequences = ("input_values", "input_features", "attention_mask")
    by_token = True

    @classmethod
    def preference(cls, config: dict[str, Any], named: bool) -> int | None:
        bare = all(name.endswith("Model") for name in config.get("architectures") or ())
        return 3 if named else -1 if bare else None

    def built_in(self, model: Any, options: BatchOptions) -> Batches:
        if options.max_length:
            raise InputError(
                "--max-length counts tokens, and sounds have none. Give longer ones with --data."
            )
        form = media.find_form(model, sounds.forms(model), lambda form: form.rows(2, random.Random(0)))
        draw, rows, batches = random.Random(options.seed), options.rows or form.default_rows, []
        blank = media.setting(model.config, "blank_token_id", "pad_token_id")
        letters = [letter for letter in range(model.config.vocab_size) if letter != blank]
        for _ in range(options.steps):
            batch = form.rows(rows, draw)
            frames = _frames(model, batch | {"labels": padded_labels([letters[:1]] * rows)})
            # A letter that repeats needs a blank between, so half of the frames is the most that always fits.
            labels = [draw.choices(letters, k=draw.randint(1, max(1, count // 2))) for count in frames]
            batches.append(batch | {"labels": padded_labels(labels)})
            self.reader.manifest.task.frames.append(frames)
        return batches

    def completed(self, model: Any, batches: Batches) -> Batches:
        self.reader.manifest.task.frames = [_frames(model, batch) for batch in batches]
        return batches

    def count(self, batch: dict[str, Tensor], step: int) -> float:
        """A sum is one term, however many rows it is over."""
        config = self.reader.manifest.task.config or {}
        return 1 if config.get("ctc_loss_reduction") == "sum" else super().count(batch, step)

    def layout(self, step: int) -> RowLayout:
        frames = torch.tensor(self.reader.manifest.task.frames[step - 1], device="cpu")
        return TokenLayout(torch.arange(int(frames.max()), device="cpu") < frames[:, None])
