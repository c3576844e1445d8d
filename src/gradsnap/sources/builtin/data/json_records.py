"""Read JSON Lines, or one JSON array, a record at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import is_part_of_a_row
from gradsnap.sources.builtin.data.streams import Record, Text

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_LIST_END = r"\](\s*[,\]]|\n|$)"  # so that "[1, 2] found that" is prose
_START = re.compile(
    rf"""(\[\s*)*{{\s*("|'\w+':)"""
    rf"|(\[\s*)+{_STRING}\s*(,|{_LIST_END})"
    rf"|(\[\s*)+\d+\s*,[\d\s,]*({_LIST_END}|$)"
)
_NOT_SPACE = re.compile(r"\S")
_ASIDES = ("//", "#", "```")  # comments, and the fence around pasted code


def _without_asides(head: list[str]) -> list[str]:
    return [*itertools.dropwhile(lambda line: line.startswith(_ASIDES), map(str.strip, head))]


def looks_like_json(head: list[str]) -> bool:
    lines = _without_asides(head)
    strings = len(lines) > 1 and all(re.fullmatch(_STRING, line) for line in lines)
    return strings or bool(_START.match("\n".join(lines)))


def is_indented(head: list[str]) -> bool:
    """Whether the first line is only brackets, so that the lines cannot be meant as rows."""
    return not _without_asides(head)[0].strip("[{ ")


class _Values:
    """Hands the standard parser one value at a time, with no more of the file than that takes."""

    def __init__(self, text: Text) -> None:
        self._text, self._buffer, self._at, self.line = text, "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def _read_more(self) -> bool:
        parts, size = [self._buffer[self._at :]], 0
        self._text.check_record_size(self.line, len(parts[0]))
        for _, piece in self._text.pieces:
            parts.append(piece)
            size += len(piece)
            if size > len(parts[0]):  # doubling, so that a long value is parsed only a few times
                break
        self._buffer, self._at = "".join(parts), 0
        return size > 0

    def _move_to(self, place: int) -> None:
        self.line += self._buffer.count("\n", self._at, place)
        self._at = place

    def peek(self) -> str:
        """The next character that is not a space or in a comment, or nothing at the end."""
        while True:
            found = _NOT_SPACE.search(self._buffer, self._at)
            self._move_to(found.start() if found else len(self._buffer))
            if not found:
                if not self._read_more():
                    return ""
            elif self._buffer.startswith(_ASIDES, self._at):
                while (end := self._buffer.find("\n", self._at)) < 0 and self._read_more():
                    pass
                self._move_to(len(self._buffer) if end < 0 else end)
            else:
                return found[0]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # The longest thing that a piece's end can cut, other than a string, is a pair of \u escapes.
                cut = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - 12
                if not (cut and self._read_more()):
                    raise self.refusal(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError) as error:
                raise self.refusal(str(error)) from None
            else:
                if not (isinstance(value, int) and end == len(self._buffer)):
                    self._move_to(end)
                    return value
                if not self._read_more():  # for a number that may go on
                    self._move_to(len(self._buffer))
                    return value

    def items(self) -> Iterator[Any]:
        """Those of the array that starts here."""
        self.take("[")
        while not self.take("]"):
            yield self.value()
            if not self.take(",") and self.peek() != "]":
                raise self.refusal("Expecting ',' or ']'")

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self._text.at(self.line)} is not JSON ({cause}). Put one object on each line.")


def read_json(text: Text, column: str | None) -> Iterator[Record]:
    values = _Values(text)
    if values.peek() == "[":
        where, items = text.at(values.line), values.items()
        if not (first := list(itertools.islice(items, 1))):
            raise InputError(f"{text.path} is an empty array. Add some texts.")
        if column is None and is_part_of_a_row(first[0]):  # then each line is such a list
            yield Record(where, [*first, *items])
        else:
            for number, item in enumerate(itertools.chain(first, items), 1):
                yield Record(f"{text.path}, item {number},", item)
            if values.peek():
                raise values.refusal("more follows the array")
    while values.peek():
        yield Record(text.at(values.line), values.value())
