"""Read a data file into the rows of each step, and note what was done to them."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.encoding import Encoded, Encoder
from gradsnap.sources.builtin.data.examples import Example, Row, describe
from gradsnap.sources.builtin.data.formats import open_records
from gradsnap.sources.builtin.data.schemas import example_of
from gradsnap.sources.builtin.data.streams import Record

DEFAULT_ROWS = 32
_COUNTED_BYTES, _COUNTED_ROWS = 2**20, 10_000  # up to these, the unused rows are counted for the note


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
    path, most, encoder = Path(data), most or DEFAULT_ROWS, Encoder(tokenizer, length)
    encoded: list[Encoded] = []
    empty = 0
    with open_records(path, column, notes) as (format_name, records):
        for record in records:
            example = example_of(record, column)
            # A text may be only characters that the tokenizer drops.
            if example is None or not (result := encoder.encode(example)).row.ids:
                empty += 1
                continue
            if not encoded:
                notes.append(_first_row(format_name, example))
            encoded.append(result)
            if len(encoded) == most * steps:
                break
        unused = _count_rest(path, records, column)
    if not encoded:
        cause = f"only empty rows ({empty}). Fill them in, or use --column" if empty else "no rows. Add some"
        raise InputError(f"{data} has {cause}.")
    if empty:
        notes.append(f"Skipped {empty} empty {'row' if empty == 1 else 'rows'} of the data.")
    if unused is None:
        notes.append(f"Only the first {len(encoded)} rows of the data are used (--rows). The rest is unread.")
    spans = step_spans(data, len(encoded) + (unused or 0), most, steps, notes)
    for span in spans:
        if all(result.truncated and not any(result.row.scored) for result in encoded[span]):
            raise InputError(
                f"In {data}, a batch has no targets: each row is cut to {length} tokens before its first one. "
                "Raise --max-length, or give rows with shorter prompts."
            )
    notes += _changes(encoded[: spans[-1].stop], tokenizer, length)
    return [[result.row for result in encoded[span]] for span in spans]


def _count_rest(path: Path, records: Iterator[Record], column: str | None) -> int | None:
    """None if there is more, and counting it would be slow. Damage in rows that are not used is no error."""
    most = _COUNTED_ROWS if path.is_file() and path.stat().st_size <= _COUNTED_BYTES else 1
    try:
        filled = [example_of(record, column) is not None for record in itertools.islice(records, most)]
    except (InputError, EOFError):
        return None
    return sum(filled) if len(filled) < most else None


def _first_row(format_name: str, example: Example) -> str:
    columns = " and ".join(f'"{name}"' for name in example.columns)
    note = f"The data was read as {format_name}{columns and f', from {columns}'}."
    if example.passed_over:
        note += f" It could also be read with --column {example.passed_over[0]}."
    return f"{note} Its first row is {describe(example.content)}."


def _changes(encoded: list[Encoded], tokenizer: Any | None, length: int) -> Iterator[str]:
    bare = [result for result in encoded if not any(result.row.scored)]
    counts = {
        f"sequences were truncated to {length} tokens (--max-length).": sum(e.truncated for e in encoded),
        "rows have no target left: the prompt fills them (--max-length).": sum(e.truncated for e in bare),
        "rows have no target, such as an assistant's turn.": sum(not e.truncated for e in bare),
        "rows were put in upper case, since the tokenizer has no lower case.": sum(
            e.upper_cased for e in encoded
        ),
        "conversations are scored whole, since the chat template does not show where the assistant's turns are.": sum(
            e.prompt_scored for e in encoded
        ),
    }
    yield from (f"{count} of {len(encoded)} {what}" for what, count in counts.items() if count)
    # GPT-2's unknown token is also the one that ends a text.
    if tokenizer is None or tokenizer.unk_token_id == tokenizer.eos_token_id:
        return
    if unknown := sum(result.row.ids.count(tokenizer.unk_token_id) for result in encoded):
        yield f"The data has {unknown} unknown tokens, which the tokenizer has no entry for."
