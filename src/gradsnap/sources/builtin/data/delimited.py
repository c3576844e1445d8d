"""Read CSV and its relatives, and tell such a table from lines of prose."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import choices, names_a_row
from gradsnap.sources.builtin.data.streams import MAX_RECORD_CHARACTERS, Record, Text

TABLE_SUFFIXES = {".csv", ".tsv"}
_DELIMITERS = "\t,;|"
_ONE_COLUMN = "\0"  # which no text holds
_MOST_TITLES = 5
_NAME = re.compile(r"(#? ?[^\W\d][\w./()%:-]*( [\w./()%\[\]-]+){0,2}(?<![.:]))?")


class Shape(NamedTuple):
    delimiter: str
    titles: int = 0  # the lines above the header that are not blank
    padded: bool = False  # typed with spaces around the delimiters
    quoted: bool = True

    def parse(self, lines: Iterable[str], strict: bool = True) -> Iterator[list[str]]:
        csv.field_size_limit(MAX_RECORD_CHARACTERS)
        rows = csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=self.padded,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=strict and not self.padded,
        )
        return ([cell.strip() for cell in row] if self.padded else row for row in rows)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(Shape(delimiter, padded=True).parse([line]))


def _shape(text: Text, delimiter: str, titles: int = 0) -> Shape:
    padded = any(cell.startswith(" ") for cell in text.head[titles].split(delimiter)[1:])
    shape = Shape(delimiter, titles, padded)
    if delimiter in ("\t", _ONE_COLUMN):  # often written with no quoting, so that a quote is just text
        try:
            list(shape.parse(text.head[titles:]))
        except csv.Error as error:
            return shape._replace(quoted="end of data" in str(error) and not text.head_is_all)
    return shape


def _is_punctuation(shape: Shape) -> bool:
    return shape.padded and shape.delimiter in ",;"


def _is_even(text: Text, shape: Shape) -> bool:
    """Whether the first rows are about all as wide as the header."""
    rows = list(shape.parse(text.head[shape.titles :], strict=False))
    even = sum(len(row) == len(rows[0]) for row in rows[1:])
    return even > 0 and even >= 0.6 * (len(rows) - 1 - (not text.head_is_all))


def find_header(text: Text, column: str | None, surely_a_table: bool) -> Shape | None:
    """The shape of the table, if a header near the top names the columns that a row is made of."""
    for titles, line in enumerate(text.head):
        for delimiter in (*_DELIMITERS, _ONE_COLUMN):
            names = _cells(line, delimiter)
            if (len(names) == 1) != (delimiter == _ONE_COLUMN) or not names_a_row(names, column):
                continue
            above = [title for title in text.head[:titles] if not title.startswith(("#", "sep="))]
            # A line above that is as wide would be the header itself, and this one a row.
            width = max(sum(map(bool, names)), 2 * surely_a_table)
            if len(above) > _MOST_TITLES or any(
                title.count('"') % 2 or sum(map(bool, _cells(title, delimiter))) >= width for title in above
            ):
                continue
            shape = _shape(text, delimiter, titles)
            named, prose = all(map(_NAME.fullmatch, names)), _is_punctuation(shape)
            if surely_a_table or (named and not prose and not above):
                return shape
            if (named or not prose) and _is_even(text, shape):
                return shape
    return None


def even_columns(text: Text) -> Shape | None:
    """The shape of a table with no known header, if every line has the first one's columns."""
    comments = sum(1 for _ in itertools.takewhile(lambda line: line[0] == "#", text.head[:-1]))
    for titles, delimiter in itertools.product((0, comments), _DELIMITERS):
        shape = _shape(text, delimiter, titles)
        rows = list(shape.parse(text.head[titles:], strict=False))[: None if text.head_is_all else -1]
        if len(rows) < 2 or sum(map(bool, rows[0])) < 2 or min(map(len, rows)) < len(rows[0]):
            continue
        headed = has_header(text, shape)
        if _is_punctuation(shape):
            if headed and any(all(map(str.isdigit, cells)) for cells in zip(*rows[1:], strict=False)):
                return shape
        elif headed or max(map(len, rows)) == len(rows[0]):
            return shape
    return None


def has_header(text: Text, shape: Shape) -> bool:
    return all(map(_NAME.fullmatch, _cells(text.head[shape.titles], shape.delimiter)))


def is_aligned_with_spaces(head: list[str]) -> bool:
    names, *rows = (line.split() for line in head)
    return (
        len(names) > 1
        and bool(rows)
        and names_a_row(names, None)
        and all(map(_NAME.fullmatch, names))
        and all(len(row) in (len(names), len(names) + 1) and not names_a_row(row, None) for row in rows)
    )


def widest(text: Text) -> Shape:
    return _shape(text, max(_DELIMITERS, key=lambda delimiter: len(_cells(text.head[0], delimiter))))


class _Lines:
    """Whole lines for the csv module. `first` is the number of the line that the current record starts on."""

    def __init__(self, text: Text) -> None:
        self._text, self.first = text, 0

    def __iter__(self) -> Iterator[str]:
        parts, size = [], 0
        for number, piece in self._text.pieces:
            size = size + len(piece) if self.first else len(piece)
            self.first = self.first or number
            self._text.check_record_size(self.first, size)
            parts.append(piece)
            if piece.endswith("\n"):
                yield "".join(parts)
                parts = []
        if parts:
            yield "".join(parts)


def read_delimited(text: Text, shape: Shape, column: str | None) -> Iterator[Record]:
    lines, names = _Lines(text), list[str]()
    source = iter(lines)
    for _ in itertools.islice(filter(str.strip, source), shape.titles):
        lines.first = 0
    try:
        for cells in shape.parse(source):
            where, lines.first = text.at(lines.first), 0
            stripped = [cell.strip() for cell in cells]
            if not names:
                names = stripped if any(stripped) else []
                _refuse_repeats(names, where, column)
            elif stripped not in (
                [],
                names,
                ["```"],
            ):  # joined files repeat the header, and pasted ones end in a fence
                if all(re.fullmatch(r":?-{3,}:?|", cell) for cell in stripped) and shape.delimiter == "|":
                    continue  # Markdown's rule
                if any(stripped) and (any(stripped[len(names) :]) or any(names[len(cells) :])):
                    raise InputError(
                        f"{where} has {'more' if len(cells) > len(names) else 'fewer'} cells than the header. "
                        f"Quote each cell that holds {shape.delimiter!r} or a line break, and remove lines "
                        "that are not rows."
                    )
                yield Record(where, dict(itertools.zip_longest(names, cells[: len(names)])), in_table=True)
    except csv.Error as error:
        raise InputError(
            f"{text.at(lines.first)} has a quote out of place ({error}). Put the whole cell in quotes, and "
            "double those inside it."
        ) from None


def _refuse_repeats(names: list[str], where: str, column: str | None) -> None:
    for name in choices(names, column)[0] if names_a_row(names, column) else ():
        if names.count(name) > 1:
            raise InputError(f'{where} names two columns "{name}". Rename one.')
