"""Open a data file once, so that it may be a pipe, and read only as far as is needed."""

import contextlib
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gradsnap.errors import InputError

MAX_CHARACTERS = 256 * 2**20  # that are held at once
_PIECE, _HEAD_PIECES = 2**16, 32


class Record(NamedTuple):
    where: str  # the file and the place in it, to start a sentence with
    value: Any
    in_table: bool = False


@contextlib.contextmanager
def open_stream(path: Path) -> Iterator[Any]:
    """The file's bytes, unpacked if it is gzip."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name one file in it, such as its first .parquet or .arrow.")
    try:
        with path.open("rb") as file:
            yield gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {path}: {cause}. Check the path, and that the file is whole."
        ) from None


class Text:
    """A stream's text, in pieces that are each a line or a part of one. `head` is the first that are not blank."""

    def __init__(self, path: Path, stream: Any) -> None:
        self.path = path
        self.pieces, ahead = itertools.tee(self._decode(stream))
        self.head = list(itertools.islice(filter(str.strip, ahead), _HEAD_PIECES))

    def _decode(self, stream: Any) -> Iterator[str]:
        file = io.TextIOWrapper(stream, "utf-8")
        fix = (
            "Save it as UTF-8, as with `iconv -f ITS_ENCODING -t UTF-8`. Tensors need the name .safetensors."
        )
        try:
            while piece := file.readline(_PIECE):
                if "\0" in piece:
                    raise InputError(f"{self.path} is not UTF-8 text: it holds a NUL byte. {fix}")
                yield piece.lstrip("\ufeff").removesuffix("\x1a")  # Windows' marks for a file's start and end
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 20) : error.end]
            raise InputError(f"{self.path} is not UTF-8 text, at {near!r}. {fix}") from None

    def at(self, line: int) -> str:
        return f"{self.path}, line {line},"

    def whole_lines(self) -> Iterator[str]:
        line = ""
        for piece in self.pieces:
            line += piece
            if len(line) > MAX_CHARACTERS:
                raise InputError(
                    f"{self.path} has a line of over {MAX_CHARACTERS >> 20} MiB. Put one row on each."
                )
            if line.endswith("\n"):
                yield line
                line = ""
        yield line

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, stripped, with its number."""
        return ((number, line) for number, line in enumerate(map(str.strip, self.whole_lines()), 1) if line)
