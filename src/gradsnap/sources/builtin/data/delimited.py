"""Read CSV and its relatives."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import choices
from gradsnap.sources.builtin.data.streams import MAX_CHARACTERS, Record, Text

DELIMITERS = "\t,;|"
_ONE_COLUMN = "\0"  # which no text holds
SAMPLE = 2**16  # characters of a line, within csv's default limit for a cell


def cells_of(line: str, delimiter: str) -> list[str]:
    return [
        cell.strip() for cell in next(csv.reader([line[:SAMPLE]], delimiter=delimiter, skipinitialspace=True))
    ]


def find_header(head: list[str], column: str | None) -> tuple[int, str] | None:
    """The first line that names the columns of a row, as a place in `head`, and its delimiter."""
    for (place, line), delimiter in itertools.product(enumerate(head), DELIMITERS + _ONE_COLUMN):
        names = cells_of(line, delimiter)
        if (len(names) == 1) == (delimiter == _ONE_COLUMN) and choices(names, column):
            titles = [title for title in head[:place] if not title.startswith(("#", "sep="))]
            # A line above that is as wide would be the header itself, and this one a row.
            width = max(2, sum(map(bool, names)))
            if len(titles) <= 5 and not any(
                title.count('"') % 2 or sum(map(bool, cells_of(title, delimiter))) >= width
                for title in titles
            ):
                return place, delimiter
    return None


def _reader(lines: Iterable[str], delimiter: str, padded: bool, head: list[str]) -> Any:
    csv.field_size_limit(MAX_CHARACTERS)
    # Tabs, and lone columns, are often written with no quoting. A quote that closes inside a cell shows that.
    unquoted = delimiter in ("\t", _ONE_COLUMN) and any(
        re.match(r' *"([^"]|"")*+" *\S', cell) for line in head for cell in line.split(delimiter)
    )
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, quoting=quoting, strict=not padded)


def read_delimited(text: Text, column: str | None) -> Iterator[Record]:
    widest = max(DELIMITERS, key=text.head[0].count)
    titles, delimiter = find_header(text.head, column) or (0, widest)
    padded = f"{delimiter} " in text.head[titles]  # typed with spaces after the delimiters
    numbered = enumerate(text.whole_lines, 1)
    above = max(itertools.islice((number for number, line in numbered if line.strip()), titles), default=0)
    rows = _reader((line for _, line in numbered), delimiter, padded, text.head[titles:])
    names, where = list[str](), text.at(above + 1)
    try:
        for cells in rows:
            stripped = [cell.strip() for cell in cells]
            if not names:
                names = stripped if any(stripped) else []
                for name in next(iter(choices(names, column)), ()):
                    if names.count(name) > 1:
                        raise InputError(f'{where} names two columns "{name}". Rename one.')
            # Joined files repeat the header, and Markdown has a fence and a rule.
            elif stripped not in ([], names, ["```"]) and not re.fullmatch(
                r"\|?(:?-{3,}:?\|)+(:?-{3,}:?)?", "|".join(stripped)
            ):
                if any(stripped) and (any(stripped[len(names) :]) or any(names[len(cells) :])):
                    raise InputError(
                        f"{where} has {'more' if len(cells) > len(names) else 'fewer'} cells than the header. "
                        f"Quote each cell that holds {delimiter!r} or a line break, and remove lines that are not rows."
                    )
                values = (stripped if padded else cells)[: len(names)]
                yield Record(where, dict(itertools.zip_longest(names, values)), in_table=True)
            where = text.at(above + rows.line_num + 1)
    except csv.Error as error:
        raise InputError(
            f"{where} has a quote out of place ({error}). Put the whole cell in quotes, and double those inside it."
        ) from None
