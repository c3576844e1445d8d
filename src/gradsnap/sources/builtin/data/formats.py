"""Tell a data file's format, from its name and its start, and read its records."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data import delimited, sequences
from gradsnap.sources.builtin.data.columnar import columnar_format, read_columnar
from gradsnap.sources.builtin.data.json_records import JSON_SUFFIXES, is_indented, looks_like_json, read_json
from gradsnap.sources.builtin.data.streams import Record, Text, open_stream

_COLUMNAR_SUFFIXES = {".parquet", ".arrow", ".feather"}
_SPREADSHEET_SUFFIXES = {".xlsx", ".xls", ".ods"}
_ARCHIVES = {rb"PK\x03\x04": "zip", rb"\xfd7zXZ": "xz", rb"BZh\d1AY": "bzip2", rb"\x28\xb5\x2f\xfd": "zstd"}
_MARKUP = re.compile(r"<\?xml\b|<!doctype html|<html\b", re.IGNORECASE)


@contextlib.contextmanager
def open_records(
    path: Path, column: str | None, keep: int, notes: list[str]
) -> Iterator[tuple[str, Iterator[Record]]]:
    """The format's name, and the records. Of a long line or sequence, `keep` characters at each end are kept."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with open_stream(path) as stream:
        if name := columnar_format(stream.start):
            yield name, read_columnar(path, stream, column)
            return
        if suffix in _COLUMNAR_SUFFIXES:
            raise InputError(
                f"{path} is not Parquet or Arrow, though named so. Fetch it again, or rename it."
            )
        if suffix in _SPREADSHEET_SUFFIXES:
            raise InputError(f"{path} is a spreadsheet. Save it as CSV.")
        for start, name in _ARCHIVES.items():
            if re.match(start, stream.start):
                raise InputError(f"{path} is compressed with {name}. Unpack it, or use gzip.")
        yield _read_text(Text(path, stream), suffix, column, keep, notes)


def _read_text(
    text: Text, suffix: str, column: str | None, keep: int, notes: list[str]
) -> tuple[str, Iterator[Record]]:
    path, head = text.path, text.head
    if not head:
        raise InputError(f"{path} is empty. Give a file with one text or sequence on each line.")
    if suffix in JSON_SUFFIXES:
        return "JSON", read_json(text, column)
    sequences.refuse_other_sequence_formats(text)
    if suffix in delimited.TABLE_SUFFIXES:
        shape = delimited.find_header(text, column, surely_a_table=True) or delimited.widest(text)
        return "a table", delimited.read_delimited(text, shape, column)
    if suffix in sequences.FASTQ_SUFFIXES or sequences.looks_like_fastq(head):
        return "FASTQ", sequences.read_fastq(text, keep)
    if suffix in sequences.FASTA_SUFFIXES or sequences.looks_like_fasta(head):
        return "FASTA", sequences.read_fasta(text, keep)

    # The name .txt asks for whole lines, so it takes more to read such a file as anything else.
    lines_asked = suffix == ".txt" and column is None
    as_lines = "To read each line as text, name the file .txt."
    if looks_like_json(head):
        if not lines_asked or is_indented(head):
            return "JSON", read_json(text, column)
        notes.append(
            f"{path.name} looks like JSON, but was read as lines of text. If it is JSON, name it .jsonl."
        )
    elif table := delimited.find_header(text, column, surely_a_table=column is not None):
        return "a table", delimited.read_delimited(text, table, column)
    elif table := delimited.even_columns(text):
        if delimited.has_header(text, table):
            return "a table", delimited.read_delimited(text, table, column)
        if not lines_asked:
            raise InputError(
                f"{path} looks like a table with no header: {table.delimiter!r} splits each line alike. "
                f'Add a header that names one column "text". {as_lines}'
            )
        notes.append(
            f"{path.name} looks like a table, but was read as whole lines. If it is one, add a header."
        )
    elif not lines_asked and delimited.is_aligned_with_spaces(head):
        raise InputError(
            f"{path} looks like a table with spaces between its columns. Save it as CSV. {as_lines}"
        )
    elif not lines_asked and _MARKUP.match(head[0].strip()):
        raise InputError(f"{path} is XML or HTML. Save its texts as JSON Lines. {as_lines}")
    return "lines of text", (Record(text.at(number), line) for number, line in text.lines(keep))
