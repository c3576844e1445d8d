"""Read `--data`: text, FASTA and JSON Lines as people save them, or ready tensors."""

import gzip
import json
import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradsnap.errors import InputError
from gradsnap.golden.manifest import refuse_lfs_pointer

if TYPE_CHECKING:
    from torch import Tensor

MAX_TEXT_BYTES = 256 * 2**20
BATCH_KEYS = ("input_ids", "attention_mask", "labels")
_FASTA_SUFFIXES = {".fasta", ".fa", ".faa", ".fas", ".fna"}
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
# Read as lines of text, a table would give a batch of its header, ids and commas.
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx"}
_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2", b"\x28\xb5\x2f\xfd": "zstd"}
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.-]")


def read_texts(path: Path) -> list[str]:
    """One text for each line, FASTA record or JSON object."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _TABLE_SUFFIXES:
        raise InputError(f"{path} is a table. Save its one column of text or sequences as .txt or .jsonl.")
    # Not splitlines: it also breaks at characters that are legal inside a JSON string.
    raw_lines = _decode(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    lines = [
        (number, text) for number, line in enumerate(raw_lines, 1) if (text := line.lstrip("\ufeff").strip())
    ]
    if not lines:
        raise InputError(f"{path} is empty. Give a file with one text or sequence on each line.")
    if suffix in _JSON_SUFFIXES:
        return _json_lines(path, lines)
    if suffix in _FASTA_SUFFIXES or _looks_like_fasta(lines):
        return _fasta(path, lines)
    if re.match(r'{\s*"', lines[0][1]) and suffix != ".txt":
        return _json_lines(path, lines)
    return [text for _, text in lines]


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            compressed = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if compressed else path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot read {path}: {cause}. Check the path, and that the file is whole."
        ) from None
    refuse_lfs_pointer(path, data)
    for start, name in _ARCHIVES.items():
        if data.startswith(start):
            raise InputError(f"{path} is compressed with {name}. Unpack it, or use gzip.")
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} holds over {MAX_TEXT_BYTES // 2**20} MiB. Give its first lines: one batch is enough."
        )
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}, is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} is not text. Give text, FASTA, JSON Lines or a .safetensors file.")
    return text.removesuffix("\x1a")  # the end-of-file mark of old Windows tools


def _looks_like_fasta(lines: list[tuple[int, str]]) -> bool:
    body = [text for _, text in lines if text[0] not in ">;"]
    headed = lines[0][1][0] in ">;" and any(text[0] == ">" for _, text in lines)
    return headed and bool(body) and not any(map(_NOT_A_RESIDUE.search, body))


def _fasta(path: Path, lines: list[tuple[int, str]]) -> list[str]:
    records: list[tuple[int, list[str]]] = []
    for number, text in lines:
        if text.startswith(">"):
            records.append((number, []))
        elif not text.startswith((";", "#")):
            if not records:
                raise InputError(f"{path}, line {number}, comes before any '>' header. Add one, or use .txt.")
            residues = "".join(text.split())
            # Such as the > of two files joined without a line break, or GenBank's numbering.
            if stray := _NOT_A_RESIDUE.search(residues):
                raise InputError(f"{path}, line {number}: {stray[0]!r} is not a residue. Remove it.")
            records[-1][1].append(residues)
    if not records:
        raise InputError(f"{path} holds only comments. Add a '>' header and its sequence.")
    sequences = ["".join(parts).upper().rstrip("*") for _, parts in records]
    for (number, _), sequence in zip(records, sequences, strict=True):
        if not sequence:
            raise InputError(f"{path}, line {number}: the record has no sequence. Fill it in or remove it.")
    return sequences


def _json_lines(path: Path, lines: list[tuple[int, str]]) -> list[str]:
    if lines[0][1].startswith("["):  # one array, as json.dump writes it
        records = _parse_json("\n".join(text for _, text in lines), f"{path}")
        if not records:
            raise InputError(f"{path} is an empty array. Add some texts.")
        return [_text_of(record, f"{path}, item {number},") for number, record in enumerate(records, 1)]
    places = ((f"{path}, line {number},", line) for number, line in lines)
    return [_text_of(_parse_json(line, where), where) for where, line in places]


def _parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"{where} is not JSON ({cause}). Put one object on each line.") from None


def _text_of(record: Any, where: str) -> str:
    text = record.get("text", record.get("sequence")) if isinstance(record, dict) else record
    if not isinstance(text, str) or not text.strip():
        raise InputError(f'{where} has no "text" or "sequence" string. Add one.')
    if re.search("[\ud800-\udfff]", text):  # tokenizers raise a bare TypeError on these
        raise InputError(f"{where} has half of a \\u surrogate pair. Remove it.")
    return text


def read_tensors(path: Path) -> "dict[str, Tensor]":
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {path} as safetensors: {error}. Check the path and the file."
        ) from None
    for name in BATCH_KEYS:
        if name not in tensors:
            raise InputError(f"{path} has no '{name}'. It needs {', '.join(BATCH_KEYS)}.")
        values = tensors[name]
        if values.ndim != 2 or values.shape != tensors["input_ids"].shape or not values.numel():
            raise InputError(
                f"In {path}, '{name}' has shape {list(values.shape)}. All three need one batch × sequence."
            )
        # Past 2 / eps, which is 256 in bf16, an id may already have been rounded to its neighbour.
        if values.is_floating_point() and not (
            torch.equal(values.double(), values.double().round())
            and values.double().abs().max() < 2 / torch.finfo(values.dtype).eps
        ):
            raise InputError(f"In {path}, '{name}' is not exact whole numbers. Save it as int64.")
    if extra := sorted(tensors.keys() - set(BATCH_KEYS)):
        raise InputError(f"{path} also holds '{extra[0]}', which would be ignored. Remove it, or use --case.")
    return {name: tensors[name].long() for name in BATCH_KEYS}
