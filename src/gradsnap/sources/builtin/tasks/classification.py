"""A label for each sequence, each token or each image."""

import random
from typing import Any

import torch
from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.observe.calls import IGNORE
from gradsnap.sources.builtin.tasks import images, media
from gradsnap.sources.builtin.tasks.labelled import Labelled, TokenLabelled
from gradsnap.sources.builtin.tasks.task import Batches, BatchOptions
from gradsnap.sources.builtin.tasks.token_batches import BatchMaker


def row_labels(config: Any, rows: int, draw: random.Random) -> Tensor:
    """Of the kind that the config's `problem_type` asks for, as transformers reads it."""
    classes = config.num_labels
    if config.problem_type == "multi_label_classification":
        return torch.tensor([[float(draw.random() < 0.4) for _ in range(classes)] for _ in range(rows)])
    if config.problem_type == "regression" or classes == 1:
        return torch.tensor([[draw.gauss(0, 1) for _ in range(classes)] for _ in range(rows)]).squeeze(1)
    first = draw.randrange(classes)  # every class has its turn, and neighbours differ
    return torch.tensor([(first + row + row // 3) % classes for row in range(rows)])


def _text(model: Any, maker: BatchMaker) -> list[list[int]]:
    rows, end = maker.token_rows(), getattr(model.config, "eos_token_id", None)
    if model.config.is_encoder_decoder and isinstance(end, int):  # it classifies by the one end token
        return [[*ids[:-1], end] for ids in rows]
    return rows


def _with_boxes(model: Any, batch: dict[str, Tensor], draw: random.Random) -> dict[str, Tensor]:
    """A model of documents also takes each token's place on the page."""
    if "bbox" not in media.parameters_of(model):
        return batch
    corners = torch.tensor([draw.randrange(400) for _ in range(2 * batch["input_ids"].numel())])
    corners = corners.view(*batch["input_ids"].shape, 2) * batch["attention_mask"][..., None]
    boxes = torch.cat([corners, corners + corners % 50], -1)
    return batch | {"bbox": boxes / 1000 if hasattr(model.config, "bbox_scale") else boxes}


class SequenceClassification(Labelled):
    head, model_types = "ForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"
    sequences = (*Labelled.sequences, "bbox")

    def built_in(self, model: Any, options: BatchOptions) -> Batches:
        maker, batches = self.maker(options), []
        for _ in range(options.steps):
            rows = _text(model, maker)
            batch = maker.padded([(ids, ids) for ids in rows])
            batch["labels"] = row_labels(model.config, len(rows), maker.random)
            batches.append(_with_boxes(model, batch, maker.random))
        return batches


class TokenClassification(TokenLabelled):
    head, model_types = "ForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES"
    sequences = (*TokenLabelled.sequences, "bbox")

    def built_in(self, model: Any, options: BatchOptions) -> Batches:
        maker = self.maker(options)
        draw, classes = maker.random, model.config.num_labels

        def labels(ids: list[int]) -> list[int]:
            """As for words of several tokens, where only the first has a label."""
            return [
                draw.randrange(classes) if n == 1 or draw.random() < 0.7 else IGNORE for n in range(len(ids))
            ]

        steps = (
            maker.padded([(ids, labels(ids)) for ids in maker.token_rows()]) for _ in range(options.steps)
        )
        return [_with_boxes(model, batch, draw) for batch in steps]


class ImageClassification(Labelled):
    head, model_types = "ForImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"

    @classmethod
    def preference(cls, config: dict[str, Any], named: bool) -> int | None:
        """A bare backbone gets a classifier. A model with another objective, such as CLIP's, does not."""
        bare = all(name.endswith("Model") for name in config.get("architectures") or ())
        return 3 if named else -1 if bare and "text_config" not in config else None

    def built_in(self, model: Any, options: BatchOptions) -> Batches:
        if options.max_length:
            raise InputError("--max-length counts tokens, and images have none. Use --set image_size=N.")
        draw, task = random.Random(options.seed), self.reader.manifest.task
        form = media.find_form(model, images.forms(model), lambda form: form.rows(2, random.Random(0)))
        task.flattened, rows = list(form.flattened), options.rows or form.default_rows
        return [
            form.rows(rows, draw) | {"labels": row_labels(model.config, rows, draw)}
            for _ in range(options.steps)
        ]
