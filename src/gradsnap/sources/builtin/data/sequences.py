"""Read FASTA and FASTQ."""

import re
from collections.abc import Iterator

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.streams import Record, Text

_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.-]")


def _residues(text: Text, number: int, line: str) -> str:
    residues = "".join(line.split())
    # Such as the > of two files joined without a line break, or GenBank's numbering.
    if stray := _NOT_A_RESIDUE.search(residues):
        raise InputError(f"{text.path}, line {number}: {stray[0]!r} is not a residue. Remove it.")
    return residues.upper()


def read_fasta(text: Text, column: str | None) -> Iterator[Record]:
    header, sequence = 0, ""
    for number, line in text.lines():
        if line[0] == ">":
            if header:
                yield Record(text.at(header), sequence.rstrip("*"))
            header, sequence = number, ""
        elif line[0] not in ";#":
            if not header:
                raise InputError(f"{text.at(number)} comes before any '>' header. Add one, or use .txt.")
            sequence += _residues(text, number, line)
    if not header:
        raise InputError(f"{text.path} holds only comments. Add a '>' header and its sequence.")
    yield Record(text.at(header), sequence.rstrip("*"))


def read_fastq(text: Text, column: str | None) -> Iterator[Record]:
    lines = text.lines()
    for header, title in lines:
        sequence, scores, line = "", "", ""
        for number, line in lines:
            if title[0] != "@" or line[0] == "+":
                break
            sequence += _residues(text, number, line)
        # Scores may start with @ or +, so only their count tells where they end.
        while len(scores) < len(sequence) and (more := next(lines, None)):
            scores += more[1]
        if title[0] != "@" or not line.startswith("+") or len(scores) != len(sequence):
            raise InputError(
                f"{text.at(header)} does not start a FASTQ record: '@' and a name, the sequence, '+', and a score "
                "for each residue. Correct it."
            )
        yield Record(text.at(header), sequence)
