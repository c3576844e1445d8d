"""Tokenize a data file into the rows of each step."""

from pathlib import Path
from typing import Any, NamedTuple

from gradsnap.data.files import read_texts
from gradsnap.errors import InputError

DEFAULT_ROWS = 32


class Row(NamedTuple):
    ids: list[int]
    scored: list[bool]  # for each token, whether it may be a target


def step_spans(data: str, count: int, most: int, steps: int, notes: list[str]) -> list[slice]:
    rows = min(most, count // steps)
    if not rows:
        raise InputError(f"{data} has {count} rows, too few for {steps} steps. Add rows or lower --steps.")
    if rows * steps < count:
        notes.append(f"Only the first {rows * steps} of the {count} rows of the data are used (--rows).")
    return [slice(step * rows, (step + 1) * rows) for step in range(steps)]


def read_rows(
    data: str,
    tokenizer: Any | None,
    steps: int,
    most: int | None,
    length: int,
    notes: list[str],
    column: str | None = None,
) -> list[list[Row]]:
    texts = read_texts(Path(data))
    if tokenizer is None:
        raise InputError(
            f"{data} needs a tokenizer, and none could be loaded for the model. "
            "Give a .safetensors file with input_ids, attention_mask and labels."
        )
    spans = step_spans(data, len(texts), most or DEFAULT_ROWS, steps, notes)
    texts = texts[: spans[-1].stop]
    rows = tokenizer(texts, truncation=True, max_length=length)["input_ids"]
    if cut := sum(len(whole) > length for whole in tokenizer(texts)["input_ids"]):
        notes.append(f"{cut} of {len(rows)} sequences were truncated to {length} tokens (--max-length).")
    if unknown := sum(row.count(tokenizer.unk_token_id) for row in rows):
        notes.append(f"The data has {unknown} unknown tokens, which the tokenizer has no entry for.")
    return [[Row(ids, [True] * len(ids)) for ids in rows[span]] for span in spans]
