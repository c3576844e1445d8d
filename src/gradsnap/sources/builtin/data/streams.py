"""Open a data file once, so that it may be a pipe, and read it a piece at a time."""

import contextlib
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gradsnap.errors import InputError
from gradsnap.golden.manifest import refuse_lfs_pointer

MAX_RECORD_CHARACTERS = 256 * 2**20  # of JSON or CSV, where a record must be parsed whole
_PIECE = 2**16
_HEAD_LINES, _HEAD_CHARACTERS = 32, 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")


class Record(NamedTuple):
    where: str  # the file and the place in it, to start a sentence with
    value: Any
    in_table: bool = False


class Stream(io.RawIOBase):
    """Bytes whose `start` can be looked at before they are read. A pipe's `peek` may give just one."""

    def __init__(self, file: Any) -> None:
        self.start: bytes = file.read(64)
        self._file, self._unread = file, self.start

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._file.read1(len(buffer))
        self._unread, buffer[: len(data)] = self._unread[len(data) :], data
        return len(data)


@contextlib.contextmanager
def open_stream(path: Path) -> Iterator[Stream]:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name one file in it, such as its first .parquet or .arrow.")
    try:
        with path.open("rb") as file:
            stream = Stream(file)
            if stream.start.startswith(b"\x1f\x8b"):
                stream = Stream(gzip.open(io.BufferedReader(stream)))  # noqa: SIM115
            refuse_lfs_pointer(path, stream.start)
            yield stream
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {path}: {cause}. Check the path, and that the file is whole."
        ) from None


class Ends:
    """Gathers a text of any length, and keeps its first and last `keep` characters: a tokenizer cuts either end."""

    def __init__(self, keep: int) -> None:
        self._keep, self._size, self._parts = keep, 0, list[str]()

    def add(self, part: str) -> None:
        self._parts.append(part)
        self._size += len(part)
        if self._size > 8 * self._keep:
            text = self.text()
            self._parts, self._size = [text[: self._keep], text[-self._keep :]], 2 * self._keep

    def text(self) -> str:
        return "".join(self._parts)


class Text:
    """A stream's text. `head` is its first lines that are not blank, to tell the format by."""

    def __init__(self, path: Path, stream: Stream) -> None:
        self.path = path
        rest, start, filled, size = self._decode(stream), [], 0, 0
        for number, piece in rest:
            start.append((number, piece))
            filled += piece.endswith("\n") and not piece.isspace()
            size += len(piece)
            if filled == _HEAD_LINES or size > _HEAD_CHARACTERS:
                self.head_is_all = False
                break
        else:
            self.head_is_all = True
        self.head = [line for line in "".join(piece for _, piece in start).split("\n") if line.strip()]
        self.pieces = itertools.chain(start, rest)  # each a line or a part of one, with the line's number

    def _decode(self, stream: Stream) -> Iterator[tuple[int, str]]:
        encoding = json.detect_encoding(stream.start)
        # The decoder reads ahead, and a bad byte in a row that is never used is no reason to refuse.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        file = io.TextIOWrapper(io.BufferedReader(stream), encoding, errors)
        number, at_start = 1, True
        try:
            while piece := file.readline(_PIECE):
                if "\0" in piece:
                    raise InputError(
                        f"{self.path} is not text: line {number} holds a NUL byte. Give text, FASTA, JSON, CSV, "
                        "Parquet, or tensors in a file named .safetensors."
                    )
                if not piece.isascii() and _UNDECODED.search(piece):
                    raise UnicodeError
                if len(piece) < _PIECE:
                    piece = piece.removesuffix("\x1a")  # the end-of-file mark of old Windows tools
                yield number, piece.lstrip("\ufeff") if at_start else piece  # joined files have many marks
                at_start = piece.endswith("\n")
                number += at_start
        except UnicodeError:
            raise InputError(f"{self.at(number)} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None

    def at(self, line: int) -> str:
        return f"{self.path}, line {line},"

    def lines(self, keep: int) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, stripped. A long one loses its middle."""
        line, number = Ends(keep), 0
        for number, piece in self.pieces:
            line.add(piece)
            if piece.endswith("\n"):
                if text := line.text().strip():
                    yield number, text
                line = Ends(keep)
        if text := line.text().strip():
            yield number, text

    def check_record_size(self, line: int, size: int) -> None:
        if size > MAX_RECORD_CHARACTERS:
            raise InputError(
                f"{self.at(line)} starts a record of over {MAX_RECORD_CHARACTERS // 2**20} MiB. "
                "Put one row in each record."
            )
