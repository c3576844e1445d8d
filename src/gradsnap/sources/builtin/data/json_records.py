"""Read JSON Lines, or one JSON array."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import is_part_of_a_row
from gradsnap.sources.builtin.data.streams import MAX_CHARACTERS, ONE_ROW_A_LINE, Record, Text

_ASIDES = ("//", "#", "```")  # comments, and the fence around pasted code
_COMMA_AFTER_LAST_ITEM = re.compile(r",(?=\s*]\s*$)")


def read_json(text: Text, column: str | None) -> Iterator[Record]:
    first = next((line for line in map(str.strip, text.head) if not line.startswith(_ASIDES)), "")
    is_record = first[:1] + first[-1:] in ("{}", '""')
    with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError):
        is_record = is_record or (not column and is_part_of_a_row(json.loads(first)[0]))
    if is_record:
        for number, line in text.lines():
            if not line.startswith(_ASIDES):
                yield Record(text.at(number), _parse(line, text.at(number)))
        return
    whole = io.StringIO()
    for line in text.whole_lines:
        whole.write("\n" if line.lstrip().startswith(_ASIDES) else line)
        if whole.tell() > MAX_CHARACTERS:
            raise InputError(
                f"{text.path} is one JSON value of over {MAX_CHARACTERS >> 20} MiB. {ONE_ROW_A_LINE}"
            )
    value = _parse(_COMMA_AFTER_LAST_ITEM.sub("", whole.getvalue()), str(text.path))
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield Record(f"{text.path}, item {number},", item)


def _parse(source: str, where: str) -> Any:
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where} is not JSON ({error}). Correct it. Give one array, or one record on each line, as "
            "`jq -c .` writes them."
        ) from None
