"""Read a text file once, so that it may be a pipe, and only as far as is needed."""

import gzip
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gradsnap.errors import InputError

MAX_CHARACTERS = 256 * 2**20  # of a line, or of a JSON array
ONE_ROW_A_LINE = "Put one row on each line, as `jq -c '.[]'` does for a JSON array."
_HEAD_LINES = 32
_NOT_TEXT = (
    "Save it as UTF-8, as with `iconv -f ITS_ENCODING -t UTF-8`. Unpack it if it is an archive. Parquet, Arrow "
    "and tensors need a file named .parquet, .arrow or .safetensors."
)


class Record(NamedTuple):
    where: str  # the file and the place in it, to start a sentence with
    value: Any
    in_table: bool = False


class Text:
    """A file's lines, unpacked if it is gzip. `head` is the first that are not blank, and does not use them up."""

    def __init__(self, path: Path, file: io.BufferedReader) -> None:
        self.path = path
        stream: Any = gzip.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file  # noqa: SIM115
        self.whole_lines, ahead = itertools.tee(self._decode(io.TextIOWrapper(stream, "utf-8")))
        self.head = list(itertools.islice(filter(str.strip, ahead), _HEAD_LINES))

    def _decode(self, file: io.TextIOBase) -> Iterator[str]:
        try:
            while line := file.readline(MAX_CHARACTERS + 1):
                if "\0" in line:
                    raise InputError(f"{self.path} is not UTF-8 text: it holds a NUL byte. {_NOT_TEXT}")
                if len(line) > MAX_CHARACTERS:
                    raise InputError(
                        f"{self.path} has a line of over {MAX_CHARACTERS >> 20} MiB. {ONE_ROW_A_LINE}"
                    )
                yield line.lstrip("\ufeff").removesuffix("\x1a")  # Windows' marks for a file's start and end
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 20) : error.end]
            raise InputError(f"{self.path} is not UTF-8 text, at {near!r}. {_NOT_TEXT}") from None

    def at(self, line: int) -> str:
        return f"{self.path}, line {line},"

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, stripped, with its number."""
        return ((number, line) for number, line in enumerate(map(str.strip, self.whole_lines), 1) if line)
