"""Read JSON Lines, indented records, or one JSON array."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import is_part_of_a_row
from gradsnap.sources.builtin.data.streams import Record, Text

DOCUMENT_CHARACTERS = 32 * 2**20  # that are read of a file that is not JSON Lines
_ASIDES = ("//", "#", "```")  # comments, and the fence around pasted code
_BETWEEN_RECORDS = re.compile(r"([\s,]+|(//|#|```).*)*+")


def read_json(text: Text, column: str | None) -> Iterator[Record]:
    first = next((line for line in map(str.strip, text.head) if not line.startswith(_ASIDES)), "")
    is_record = first[:1] + first[-1:] in ("{}", '""')
    with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError):
        is_record = is_record or (not column and is_part_of_a_row(json.loads(first)[0]))
    return _lines(text) if is_record else _document(text)


def _lines(text: Text) -> Iterator[Record]:
    for number, line in text.lines():
        if not line.startswith(_ASIDES):
            try:
                yield Record(text.at(number), json.loads(line))
            except (ValueError, RecursionError) as error:
                raise _not_json(text.at(number), error) from None


def _document(text: Text) -> Iterator[Record]:
    """Parses one item at a time, so that a large array costs no more than its start."""
    start = io.StringIO()
    start.writelines(itertools.takewhile(lambda _: start.tell() < DOCUMENT_CHARACTERS, text.pieces))
    source, decoder = start.getvalue(), json.JSONDecoder()

    def skip(place: int) -> int:
        return next(_BETWEEN_RECORDS.finditer(source, place)).end()

    place, is_cut = skip(0), len(source) >= DOCUMENT_CHARACTERS
    in_array = source.startswith("[", place)
    place += in_array
    for number in itertools.count(1):
        place, where = skip(place), f"{text.path}, item {number},"
        if in_array and source.startswith("]", place):
            if skip(place + 1) < len(source):
                raise _not_json(where, "more follows the array")
            return
        if place == len(source) and not (in_array or is_cut):
            return
        try:
            value, place = decoder.raw_decode(source, place)
        except (ValueError, RecursionError) as error:
            raise _not_json(
                where, f"in the first {DOCUMENT_CHARACTERS >> 20} MiB" if is_cut else error
            ) from None
        yield Record(where, value)


def _not_json(where: str, cause: object) -> InputError:
    return InputError(
        f"{where} is not JSON ({cause}). Put one object on each line, as `jq -c '.[]'` does for an array."
    )
