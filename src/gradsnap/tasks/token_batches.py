"""Make a language model's batches: tokenize, mask and pad."""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gradsnap.data.files import read_tensors, read_texts
from gradsnap.data.samples import PROTEINS, SENTENCES
from gradsnap.errors import InputError
from gradsnap.golden.manifest import TaskEntry

IGNORE = -100
# A prime count of rows and an odd width, so that nothing divides evenly by luck.
BUILT_IN_ROWS = 19
BUILT_IN_LENGTH = 63
BUILT_IN_PROTEIN_LENGTH = 127
DATA_ROWS = 32
DATA_LENGTH = 256


def targets_of(batch: dict[str, Tensor], kind: str) -> Tensor:
    """What each position's logits are scored against."""
    labels = batch["labels"]
    return labels if kind == "masked_lm" else torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE)


def text_config(task: TaskEntry) -> dict[str, Any]:
    config = task.config or {}
    return config.get("text_config") or config


@dataclass
class BatchMaker:
    task: TaskEntry
    tokenizer: Any | None
    steps: int
    rows: int | None
    max_length: int | None
    seed: int
    notes: list[str]

    def __post_init__(self) -> None:
        # Python's generator, because torch's differs between releases and devices.
        self._random = random.Random(self.seed)
        self._config = text_config(self.task)
        self._vocabulary = self._config["vocab_size"]
        named = [value for name, value in self._config.items() if name.endswith("_token_id")]
        self._special = {i for value in named for i in (value if isinstance(value, list) else [value])}
        self._special |= set(self.tokenizer.all_special_ids if self.tokenizer else ())
        self._mask = self._special_id("mask_token_id", self._vocabulary - 1)
        self._pad = self._special_id("pad_token_id", 0)

    def _special_id(self, name: str, default: int) -> int:
        found = (self._config.get(name), getattr(self.tokenizer, name, None))
        return next(
            (value for value in found if value is not None and 0 <= value < self._vocabulary), default
        )

    def make(self, data: str | None) -> list[dict[str, Tensor]]:
        if data is None:
            batches = [self._label(self._built_in(), mask_prompts=True) for _ in range(self.steps)]
        elif data.lower().endswith(".safetensors"):
            tensors = read_tensors(Path(data))
            count = len(tensors["labels"])
            spans = self._spans(data, count, self.rows or count)
            batches = [{name: values[span] for name, values in tensors.items()} for span in spans]
        else:
            batches = [self._label(rows, mask_prompts=False) for rows in self._tokenize(data)]
        for batch in batches:
            check_batch(batch, self.task, data or "the built-in batch")
        return batches

    def _length(self, default: int) -> int:
        # RoBERTa and ESM count positions from the padding index on.
        room = (self._config.get("max_position_embeddings") or self._config.get("n_positions") or 2**31) - 2
        return self.max_length or min(default, room)

    def _spans(self, data: str, count: int, most: int) -> list[slice]:
        rows = min(most, count // self.steps)
        if not rows:
            raise InputError(
                f"{data} has {count} rows, too few for {self.steps} steps. Add rows or lower --steps."
            )
        if rows * self.steps < count:
            self.notes.append(
                f"Only the first {rows * self.steps} of the {count} rows of the data are used (--rows)."
            )
        return [slice(step * rows, (step + 1) * rows) for step in range(self.steps)]

    def _tokenize(self, data: str) -> list[list[list[int]]]:
        texts = read_texts(Path(data))
        if self.tokenizer is None:
            raise InputError(
                f"{data} needs a tokenizer, and none could be loaded for {self.task.model}. "
                "Give a .safetensors file with input_ids, attention_mask and labels."
            )
        spans, length = self._spans(data, len(texts), self.rows or DATA_ROWS), self._length(DATA_LENGTH)
        texts = texts[: spans[-1].stop]
        rows = self.tokenizer(texts, truncation=True, max_length=length)["input_ids"]
        if cut := sum(len(whole) > length for whole in self.tokenizer(texts)["input_ids"]):
            self.notes.append(
                f"{cut} of {len(rows)} sequences were truncated to {length} tokens (--max-length)."
            )
        if unknown := sum(row.count(self.tokenizer.unk_token_id) for row in rows):
            self.notes.append(f"The data has {unknown} unknown tokens, which the tokenizer has no entry for.")
        return [rows[span] for span in spans]

    def _built_in(self) -> list[list[int]]:
        vocabulary = self.tokenizer.get_vocab() if self.tokenizer else {}
        protein = len(vocabulary) < 200 and all(letter in vocabulary for letter in "ACDEFGHIKLMNPQRSTVWY")
        longest = self._length(BUILT_IN_PROTEIN_LENGTH if protein else BUILT_IN_LENGTH)
        count, shortest = self.rows or BUILT_IN_ROWS, min(longest, max(5, longest // 8))
        others = range(shortest, max(longest, shortest + 1))
        lengths = [longest, *self._random.sample([*others] * -(-count // len(others)), count - 1)]
        # Ranks take every Nth row. Dealing the longest to some residues keeps their token counts far apart.
        places = sorted(range(count), key=lambda row: (3 * (row % 2) + 2 * (row % 3), row))
        lengths = [length for _, length in sorted(zip(places, sorted(lengths, reverse=True), strict=True))]
        if self.tokenizer is None or len(self.tokenizer) > self._vocabulary:
            ordinary = self._ordinary_tokens()
            # Zipf's law: some tokens repeat often and some never appear, as in real data.
            weights = list(itertools.accumulate(1 / (rank + 10) for rank in range(len(ordinary))))
            return [self._random.choices(ordinary, cum_weights=weights, k=length) for length in lengths]
        pool, joiner = (PROTEINS, "") if protein else (SENTENCES, " ")
        rows = []
        for length in lengths:
            text = joiner.join(self._random.sample(pool, len(pool)) * (1 + length // 200))
            rows.append(self.tokenizer(text, truncation=True, max_length=length)["input_ids"])
        return rows

    def _ordinary_tokens(self) -> list[int]:
        reserved = self._special | ({self._mask} if self.task.kind == "masked_lm" else set())
        return [token for token in range(self._vocabulary) if token not in reserved]

    def _label(self, rows: list[list[int]], mask_prompts: bool) -> dict[str, Tensor]:
        inputs, labels = [], []
        seen = sorted({token for row in rows for token in row} - self._special)
        for number, row in enumerate(rows):
            ids, targets = list(row), list(row)
            if self.task.kind == "masked_lm":
                targets = [IGNORE] * len(row)
                places = [place for place, token in enumerate(row) if token not in self._special]
                count = min(len(places), max(1, round(len(places) * self._random.uniform(0.1, 0.3))))
                for place in self._random.sample(places, count):
                    targets[place], draw = row[place], self._random.random()
                    ids[place] = (
                        self._mask if draw < 0.8 else self._random.choice(seen) if draw < 0.9 else row[place]
                    )
            elif mask_prompts and number % 3 == 2:
                targets[: len(row) // 2] = [IGNORE] * (len(row) // 2)
            inputs.append(torch.tensor(ids, dtype=torch.long))
            labels.append(torch.tensor(targets, dtype=torch.long))
        return {
            "input_ids": pad_sequence(inputs, batch_first=True, padding_value=self._pad),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in inputs], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORE),
        }


def check_batch(batch: dict[str, Tensor], task: TaskEntry, where: str) -> None:
    vocabulary, mask = text_config(task)["vocab_size"], batch["attention_mask"]
    targets = targets_of(batch, task.kind)
    scored = targets != IGNORE
    for name, values in (("input_ids", batch["input_ids"]), ("labels", targets[scored])):
        if (outside := values[(values < 0) | (values >= vocabulary)]).numel():
            raise InputError(
                f"In {where}, {name} holds {int(outside[0])}, outside the model's vocabulary of {vocabulary}. "
                "Use this model's tokenizer, and -100 for a position with no label."
            )
    if ((mask != 0) & (mask != 1)).any() or not mask.any(1).all():
        raise InputError(f"In {where}, attention_mask must be 0 or 1, with a token in every row. Correct it.")
    if not scored.any():
        raise InputError(
            f"There are no targets in {where}, so there is no loss. Give some labels that are not -100."
        )
    if (stray := (scored & (mask == 0)).nonzero()).numel():
        raise InputError(
            f"In {where}, row {int(stray[0, 0])} has a label that is predicted from padding, where backends "
            "differ. Set it to -100."
        )
