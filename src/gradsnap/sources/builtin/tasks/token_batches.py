"""Make a language model's batches, from a data file or the built-in rows."""

import itertools
import random
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gradsnap.errors import InputError
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.calls import IGNORE
from gradsnap.sources.builtin.data.corpus import PROTEINS, SENTENCES
from gradsnap.sources.builtin.data.examples import Row
from gradsnap.sources.builtin.data.rows import read_rows
from gradsnap.sources.builtin.tasks import config_lengths as reach
from gradsnap.sources.builtin.tasks.task import BatchOptions

# A prime count of rows and an odd width, so that nothing divides evenly by luck.
BUILT_IN_ROWS = 19
BUILT_IN_LENGTH = 63
BUILT_IN_PROTEIN_LENGTH = 127
DATA_LENGTH = 256
SHORTEST_ROW = 2
# A row that crosses a window pads all the others. Past these, the window is listed as unexercised.
MOST_LOGITS = 2**27
MOST_ATTENTION_SCORES = 2**26
# A smaller batch has no row to spare for each oddity.
_ROWS_FOR_ONE_ODDITY = 4


class BatchMaker:
    def __init__(
        self, manifest: Manifest, config: dict[str, Any], tokenizer: Any, options: BatchOptions, causal: bool
    ) -> None:
        self._notes, self._config, self._options, self._causal = manifest.warnings, config, options, causal
        self.tokenizer = tokenizer
        # Python's generator, because torch's differs between releases and devices.
        self.random = random.Random(options.seed)
        self._vocabulary = self._config["vocab_size"]
        named = [value for name, value in self._config.items() if name.endswith("_token_id")]
        self.special = {i for value in named for i in (value if isinstance(value, list) else [value])}
        self.special |= set(self.tokenizer.all_special_ids if self.tokenizer else ())
        self.mask = self._special_id("mask_token_id", self._vocabulary - 1)
        self._pad = self._special_id("pad_token_id", 0)

    def _special_id(self, name: str, default: int) -> int:
        found = (self._config.get(name), getattr(self.tokenizer, name, None))
        return next((i for i in found if i is not None and 0 <= i < self._vocabulary), default)

    def rows_by_step(self) -> Iterable[list[Row]]:
        """From a file of text, or built in."""
        data, steps, most = self._options.data, self._options.steps, self._options.rows
        if data is None:
            return (self._mask_prompts(self.token_rows()) for _ in range(steps))
        return read_rows(
            data, self.tokenizer, steps, most, self._length(DATA_LENGTH), self._notes, self._options.column
        )

    def _length(self, default: int) -> int:
        room = (reach.position_limit(self._config) or 2**31) - reach.RESERVED_POSITIONS
        return self._options.max_length or min(default, room)

    def _crossing(self, rows: int) -> int:
        """The length that crosses every window that is cheap to cross, or 0."""
        heads = self._config.get("num_attention_heads")
        heads = heads if isinstance(heads, int) else 16
        lengths = (reach.crossing_length(self._config, size) for size in reach.windows(self._config).values())
        cheap = (
            length
            for length in lengths
            if rows * length * self._vocabulary <= MOST_LOGITS
            and rows * heads * length**2 <= MOST_ATTENTION_SCORES
        )
        return 0 if self._options.max_length else max(cheap, default=0)

    def token_rows(self) -> list[list[int]]:
        vocabulary = self.tokenizer.get_vocab() if self.tokenizer else {}
        protein = len(vocabulary) < 200 and all(letter in vocabulary for letter in "ACDEFGHIKLMNPQRSTVWY")
        longest = self._length(BUILT_IN_PROTEIN_LENGTH if protein else BUILT_IN_LENGTH)
        count, shortest = self._options.rows or BUILT_IN_ROWS, min(longest, max(5, longest // 8))
        others = range(shortest, max(longest, shortest + 1))
        lengths = self.random.sample([*others] * -(-count // len(others)), count - 1)
        lengths = [max(longest, self._crossing(count)), *sorted(lengths, reverse=True)]
        if count >= _ROWS_FOR_ONE_ODDITY:
            added = self.tokenizer.num_special_tokens_to_add() if self.tokenizer else 0
            lengths[-1] = min(lengths[-1], max(SHORTEST_ROW, added + 1))
        # Ranks take every Nth row. Dealing the longest to some residues keeps their token counts far apart.
        places = sorted(range(count), key=lambda row: (3 * (row % 2) + 2 * (row % 3), row))
        lengths = [length for _, length in sorted(zip(places, lengths, strict=True))]
        if self.tokenizer is None or len(self.tokenizer) > self._vocabulary:
            reserved = self.special | (set() if self._causal else {self.mask})
            ordinary = [token for token in range(self._vocabulary) if token not in reserved]
            # Zipf's law: some tokens repeat often and some never appear, as in real data.
            weights = list(itertools.accumulate(1 / (rank + 10) for rank in range(len(ordinary))))
            return [self.random.choices(ordinary, cum_weights=weights, k=length) for length in lengths]
        pool, joiner = (PROTEINS, "") if protein else (SENTENCES, " ")
        rows = []
        for length in lengths:
            text = joiner.join(self.random.sample(pool, len(pool)) * (1 + length // 200))
            rows.append(self.tokenizer(text, truncation=True, max_length=length)["input_ids"])
        return rows

    def _mask_prompts(self, rows: list[list[int]]) -> list[Row]:
        prompts = [
            len(ids) // 2 if self._causal and number % 3 == 2 else 0 for number, ids in enumerate(rows)
        ]
        # Rows with no target, as when a long prompt is cut before its answer. Never the longest or shortest.
        by_length = sorted(range(len(rows)), key=lambda number: len(rows[number]))
        for number in (by_length[len(rows) // 2], by_length[len(rows) // 4])[
            : len(rows) // _ROWS_FOR_ONE_ODDITY
        ]:
            prompts[number] = len(rows[number])
        return [
            Row(ids, [i >= prompt for i in range(len(ids))])
            for ids, prompt in zip(rows, prompts, strict=True)
        ]

    def padded(self, rows: list[tuple[list[int], list[int]]]) -> dict[str, Tensor]:
        inputs, labels = ([torch.tensor(row[part], dtype=torch.long) for row in rows] for part in (0, 1))
        return {
            "input_ids": pad_sequence(inputs, batch_first=True, padding_value=self._pad),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in inputs], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORE),
        }


class OutsideVocabulary(InputError):
    """A batch holds a token that the model has no embedding for."""


def check_tokens(batch: dict[str, Tensor], targets: Tensor, vocabulary: int, where: str) -> None:
    mask = batch["attention_mask"]
    scored = targets != IGNORE
    for name, values in (("input_ids", batch["input_ids"]), ("labels", targets[scored])):
        if (outside := values[(values < 0) | (values >= vocabulary)]).numel():
            raise OutsideVocabulary(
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
