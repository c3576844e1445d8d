"""Read FASTA and FASTQ, and know other sequence formats well enough to name them."""

import re
from collections.abc import Iterator

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.streams import Ends, Record, Text

FASTA_SUFFIXES = {".fasta", ".fa", ".faa", ".fas", ".fna", ".ffn", ".a2m", ".a3m"}
FASTQ_SUFFIXES = {".fastq", ".fq"}
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.-]")
_PLAINLY_RESIDUES = re.compile(
    r"[\d\s]*([A-Za-z*.-]{20,}|([A-Za-z]{10} ){2,}[A-Za-z]{1,10}|[A-Z*. -]{10,})[\d\s]*"
)
_OTHER_FORMATS = {
    "GenBank": r"(.*Genetic Sequence Data Bank|LOCUS {2,}\S|LOCUS\s+\S+\s+\d+ (bp|aa))",
    "EMBL or UniProt text": r"ID {3}\S.*\n[A-Z]{2}( {3}|\n)",
    "Stockholm": r"# STOCKHOLM \d",
    "Clustal": r"(CLUSTAL|MUSCLE|PROBCONS)\b.*(alignment|format|FORMAT)|CLUSTAL( [WXO]\b.*)?\n",
    "NEXUS": r"#(?i:nexus)\b",
    "PHYLIP": r"\d+ +\d+\n\S+ +[A-Z?. -]{10,}\n",
    "MSF": r"(!![AN]A_MULTIPLE_ALIGNMENT|(.*\n){0,2}.*MSF: +\d+ +Type:)",
    "PIR": r">(P1|F1|DL|DC|RL|RC|N1|N3);.*\n(?![A-Z*.-]+\n|[a-z*.-]{20,}\n)",
    "PDB": r"(HEADER {4}\S|(.*\n)*ATOM {2}[ \d]{4}\d )",
    "mmCIF": r"data_\S+\n(#|_|loop_)",
    "SAM": r"@(HD|SQ|RG|PG)\t[A-Z]{2}:",
    "VCF": r"##fileformat=VCF",
    "GFF": r"##gff-version",
}


def refuse_other_sequence_formats(text: Text) -> None:
    head = "".join(f"{line.strip()[:200]}\n" for line in text.head)
    for name, start in _OTHER_FORMATS.items():
        if re.match(start, head):
            raise InputError(f"{text.path} is in {name} format. Convert its sequences to FASTA.")


def looks_like_fasta(head: list[str]) -> bool:
    lines = [line.strip() for line in head]
    body = [line for line in lines if line[0] not in ">;#"]
    if not body or not any(line[0] == ">" for line in lines[: lines.index(body[0])]):
        return False
    # One plain line is enough, so that a stray character is reported, and does not make it prose.
    return not any(map(_NOT_A_RESIDUE.search, body)) or bool(_PLAINLY_RESIDUES.fullmatch(body[0][:200]))


def looks_like_fastq(head: list[str]) -> bool:
    lines = [line.strip() for line in head]
    after = next((line for line in lines[1:] if _NOT_A_RESIDUE.search(line)), "")
    return lines[0][0] == "@" and after in ("+", f"+{lines[0][1:]}")


def _residues(text: Text, number: int, line: str) -> str:
    residues = "".join(line.split())
    # Such as the > of two files joined without a line break, or GenBank's numbering.
    if stray := _NOT_A_RESIDUE.search(residues):
        raise InputError(f"{text.path}, line {number}: {stray[0]!r} is not a residue. Remove it.")
    return residues.upper()


def read_fasta(text: Text, keep: int) -> Iterator[Record]:
    header, sequence = 0, Ends(keep)
    for number, line in text.lines(keep):
        if line[0] == ">":
            if header:
                yield Record(text.at(header), sequence.text().rstrip("*"))
            header, sequence = number, Ends(keep)
        elif line[0] not in ";#":
            if not header:
                raise InputError(f"{text.at(number)} comes before any '>' header. Add one, or use .txt.")
            sequence.add(_residues(text, number, line))
    if not header:
        raise InputError(f"{text.path} holds only comments. Add a '>' header and its sequence.")
    yield Record(text.at(header), sequence.text().rstrip("*"))


def read_fastq(text: Text, keep: int) -> Iterator[Record]:
    lines = text.lines(keep)
    for header, title in lines:
        broken = InputError(
            f"{text.at(header)} does not start a FASTQ record: '@' and a name, the sequence, '+', and a score "
            "for each residue. Correct it."
        )
        if title[0] != "@":
            raise broken
        parts = []
        for number, line in lines:
            if line[0] == "+":
                break
            parts.append(_residues(text, number, line))
        else:
            raise broken
        # Scores may start with @ or +, so only their count tells where they end.
        missing = sum(map(len, parts))
        while missing > 0 and (scores := next(lines, None)):
            missing -= len(scores[1])
        if missing:
            raise broken
        yield Record(text.at(header), "".join(parts))
