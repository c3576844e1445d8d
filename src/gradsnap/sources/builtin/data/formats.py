"""Choose a data file's format by its suffix. A pipe has none, so its start chooses, as for an unknown suffix."""

import contextlib
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from gradsnap.errors import InputError
from gradsnap.golden.manifest import refuse_lfs_pointer
from gradsnap.sources.builtin.data.columnar import read_columnar
from gradsnap.sources.builtin.data.delimited import DELIMITERS, SAMPLE, cells_of, find_header, read_delimited
from gradsnap.sources.builtin.data.json_records import read_json
from gradsnap.sources.builtin.data.sequences import read_fasta, read_fastq
from gradsnap.sources.builtin.data.streams import Record, Text

_SUFFIXES = {
    "Parquet": ".parquet",
    "Arrow": ".arrow .feather",
    "JSON": ".jsonl .ndjson .json",
    "a table": ".csv .tsv",
    "FASTA": ".fasta .fa .faa .fas .fna .ffn .a2m .a3m",
    "FASTQ": ".fastq .fq",
}
_READERS = {"JSON": read_json, "a table": read_delimited, "FASTA": read_fasta, "FASTQ": read_fastq}
_OTHER_SEQUENCES = "in a format for annotated sequences, alignments or structures"
_FIRST_LINES = {
    _OTHER_SEQUENCES: (
        r"LOCUS {2,}\S|ID {3}\S|# STOCKHOLM|CLUSTAL\b|#NEXUS| *\d+ +\d+\n\S+ +[A-Z?. -]{10,}\n|!![AN]A_MULT|>[PF]1;"
        r"|(HEADER|REMARK) {3}|ATOM {2}[ \d]{4}\d |data_\S+\n(#|_|loop_)|@(HD|SQ)\t|##fileformat=VCF|##gff-version"
    ),
    "FASTA": r"([;#].*\n)*(>.*\n)+([A-Za-z*.-]+\n|([A-Za-z]{10} ){2})",
    "FASTQ": r"@.*\n([A-Za-z*.-]+\n)+\+",
    "a table with spaces between its columns": r"(?i)(?=.* )(\w+ +)*(text|sequence)( +\w+)*\n.*\S {2,}\S",
    "XML or HTML": r"(?i)<(\?xml|!doctype html|html)\b",
    "JSON": r"""((//|#|```).*\n)*((\[\s*)*{\s*("|'\w+':)|\[\s*(".*"\s*(,|]\n)|\d+,[\d\s,]*]\n)|(".*"\n)+$)""",
}
_NEXT_STEPS = {
    "a table with spaces between its columns": "Save it as CSV.",
    _OTHER_SEQUENCES: "Convert its sequences to FASTA.",
    "XML or HTML": "Save its texts as JSON Lines, or to read each line as text, name it .txt.",
    "a table with no header": 'Add one that names a column "text", or to read each line as text, name it .txt.',
}
_MAY_BE_LINES = ("JSON", "XML or HTML", "a table with no header", "a table with spaces between its columns")
_COLUMN_NAME = re.compile(r"([^\W\d][\w./()%-]*( [\w./()%-]+){0,2}(?<!\.))?")


@contextlib.contextmanager
def open_records(path: Path, column: str | None, notes: list[str]) -> Iterator[tuple[str, Iterator[Record]]]:
    """The format's name, and the records."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    name = next((name for name, suffixes in _SUFFIXES.items() if suffix in suffixes.split()), None)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name one file in it, such as its first .parquet or .arrow.")
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a spreadsheet. Save it as CSV.")
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.peek(64))
            if name in ("Parquet", "Arrow"):
                yield name, read_columnar(path, name, column)
            else:
                yield _read_text(Text(path, file), name, suffix, column, notes)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {path}: {cause}. Check the path, and that the file is whole."
        ) from None


def _read_text(
    text: Text, name: str | None, suffix: str, column: str | None, notes: list[str]
) -> tuple[str, Iterator[Record]]:
    if not text.head:
        raise InputError(f"{text.path} is empty. Give a file with one text or sequence on each line.")
    if name is None or (name == "FASTA" and re.match(_FIRST_LINES[_OTHER_SEQUENCES], "".join(text.head))):
        name = _format_by_start(text.head, column)
    # A line of brackets alone cannot be meant as a row.
    if suffix == ".txt" and name in _MAY_BE_LINES and not column and text.head[0].strip("[{ \n"):
        notes.append(f"{text.path.name} looks like {name}, but was read as lines of text, as .txt asks.")
        name = None
    if name is None:
        return "lines of text", (Record(text.at(number), line) for number, line in text.lines())
    if name not in _READERS:
        raise InputError(f"{text.path} is {name}. {_NEXT_STEPS[name]}")
    return name, _READERS[name](text, column)


def _format_by_start(head: list[str], column: str | None) -> str | None:
    """None for lines of text."""
    start = "".join(f"{line[:SAMPLE].strip()}\n" for line in head)
    if name := next((name for name, pattern in _FIRST_LINES.items() if re.match(pattern, start)), None):
        return name
    header = find_header(head, column)
    # One word such as "text" on a later line may be prose, and so may a comma and a space.
    if header and (header[1] in head[header[0]] or not header[0]) and ", " not in head[header[0]]:
        return "a table"
    for delimiter in DELIMITERS:
        first, *rows = (cells_of(line, delimiter) for line in head)
        if rows and sum(map(bool, first)) > 1 and all(len(row) >= len(first) for row in rows):
            is_prose = delimiter in ",;" and f"{delimiter} " in head[0] and not rows[0][0].isdigit()
            if header or (not is_prose and all(map(_COLUMN_NAME.fullmatch, first))):
                return "a table"
            if not is_prose and all(len(row) == len(first) for row in rows):
                return "a table with no header"
    return None
