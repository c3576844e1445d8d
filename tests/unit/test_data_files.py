"""`--data` files as people save them."""

import gzip
import json
import lzma

import pytest
import torch
from architectures import write_config
from data_support import read_examples
from safetensors.torch import save_file
from support import snap

from gradsnap.errors import InputError
from gradsnap.golden.parsing import read_manifest
from gradsnap.sources.builtin.data import json_records, streams
from gradsnap.sources.builtin.data.tensors import read_tensors

TEXTS = ["The café opens at nine.", 'She said "no", twice.', "A line\u2028separator is not a line break"]
PROTEINS = ["MKTAYIAKQRQISFVKSHFSRQ", "MSDNGPQNQRNAPRITF", "MALWMRLLPLLALLALWGPDPAAA"]
CLEAN = {
    "data.txt": ("".join(f"{text}\n" for text in TEXTS), TEXTS),
    "data.jsonl": ("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS), TEXTS),
    "data.fasta": ("".join(f">protein {i}\n{text}\n" for i, text in enumerate(PROTEINS)), PROTEINS),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "joined files": lambda text: b"".join(f"{line}\n".encode("utf-8-sig") for line in text.split("\n")),
    "gzip": lambda text: gzip.compress(text.encode()),
}
UNTIDY_FASTA = "; a comment\n" + "".join(
    f">protein\n{text[:10].lower()}\n{text[10:15]} {text[15:]}*\n\n" for text in PROTEINS
)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_how_a_file_was_saved_does_not_matter(tmp_path, name, saved):
    text, expected = CLEAN[name]
    (tmp_path / name).write_bytes(SAVED[saved](text))
    assert read_examples(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.fa", UNTIDY_FASTA, PROTEINS),
        ("A.FASTA.GZ", UNTIDY_FASTA, PROTEINS),
        ("a.txt", ">aligned\nMK--TA\n>second\nMS", ["MK--TA", "MS"]),
        ("a.txt", "> a quotation\nand the reply", ["> a quotation", "and the reply"]),
        ("a.json.txt", '{"text": "kept whole"}', ['{"text": "kept whole"}']),
        ("a", '{ "sequence": "MKT", "id": 1 }', ["MKT"]),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2), TEXTS),
        ("a.json", json.dumps(TEXTS), TEXTS),
        ("a.json", '[\n"a,]",\n"b",\n]\n', ["a,]", "b"]),
    ],
)
def test_the_format_is_told_from_the_name_and_the_content(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert read_examples(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\n", "is empty"),
        ("a.txt", b"fine\ncaf\xe9\n", "not UTF-8 text, at b'fine\\ncaf\\xe9'"),
        ("a.csv", "text\na\n".encode("utf-16"), "Save it as UTF-8"),
        ("a.txt", "a\nb\n".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.txt", b"plenty of text\0and more of it", "holds a NUL"),
        ("a.txt", LFS_POINTER, "git lfs pull"),
        ("a.txt.gz", gzip.compress(b"some text\n" * 99, mtime=0)[:-12], "that the file is whole"),
        ("a.txt.xz", lzma.compress(b"text"), "Unpack it"),
        ("a.fasta", b"MKT\n>late\nMKT\n", "line 1, comes before any '>' header"),
        ("a.fasta", b">one\nMKT>two\nMKT\n", "line 2: '>' is not a residue"),
        ("a.fasta", b">one\n1 mktayiakqr\n", "line 2: '1' is not a residue"),
        ("a.fasta", b"; nothing\n", "only comments"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3, is not JSON"),
        ("a.jsonl", b'{"content": "a"}\n', 'line 1, has no "text" or "sequence"'),
        ("a.jsonl", b'{"text": "cut \\ud83d"}\n', "surrogate"),
        ("a.json", b'["a", null]', "item 2,"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError) as refusal:
        read_examples(tmp_path / name)
    assert str(tmp_path / name) in str(refusal.value) and message in str(refusal.value)


def test_the_size_limit_counts_unpacked_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_CHARACTERS", 2**20)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"a" * 2**22))
    with pytest.raises(InputError, match="has a line of over 1 MiB"):
        read_examples(tmp_path / "a.gz")


def test_a_json_array_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_CHARACTERS", 2**20)
    (tmp_path / "a.json").write_text(json.dumps(["a" * 2**10] * 2**11, indent=2))
    with pytest.raises(InputError, match=r"over 1 MiB.*jq -c"):
        read_examples(tmp_path / "a.json")


def save_batch(path, **changes):
    ids = torch.arange(4, 16).reshape(2, 6)
    tensors = {"input_ids": ids, "attention_mask": torch.ones(2, 6), "labels": ids.int()} | changes
    save_file({name: values for name, values in tensors.items() if values is not None}, path)
    return path


def test_ready_tensors_come_as_int64(tmp_path):
    batch = read_tensors(save_batch(tmp_path / "a.safetensors", attention_mask=torch.ones(2, 6).bool()))
    assert {values.dtype for values in batch.values()} == {torch.int64}
    assert batch["labels"].tolist() == batch["input_ids"].tolist() and batch["attention_mask"].sum() == 12


@pytest.fixture
def record(tmp_path):
    """Records a one-layer protein model, which has a tokenizer, on a data file."""
    model = write_config(tmp_path / "model", "esm", num_hidden_layers=1)
    tokens = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", "<mask>"]
    (model / "vocab.txt").write_text("\n".join(tokens))
    return lambda data, out, *more: snap(
        "record", "--model", model, "--data", data, "--out", tmp_path / out, "--calibrate", "fp32", *more
    )


def test_an_untidy_file_records_the_same_batch(tmp_path, record):
    (tmp_path / "clean.fasta").write_text(CLEAN["data.fasta"][0])
    (tmp_path / "untidy.fa.gz").write_bytes(gzip.compress(SAVED["crlf"](UNTIDY_FASTA)))
    batches = []
    for name in ("clean.fasta", "untidy.fa.gz"):
        result = record(tmp_path / name, f"from-{name}")
        assert result.code == 0 and "unknown" not in result.output, result.output
        manifest = read_manifest(tmp_path / f"from-{name}")
        batches.append({key: manifest.tensors[key].checksums for key in manifest.keys("batch")})
        assert manifest.tensors["batch/input_ids"].shape == [3, max(map(len, PROTEINS)) + 2]
    assert batches[0] == batches[1]


def test_truncation_and_unknown_tokens_are_reported(tmp_path, record):
    (tmp_path / "a.fasta").write_text(">long\nMKTAYIAKQRQISFVKSHFSRQ\n>odd\nMKJTAJYI\n>unused\nMK\n")
    result = record(tmp_path / "a.fasta", "golden", "--max-length", 12, "--rows", 2)
    assert result.code == 0, result.output
    for output in (result.output, snap("show", tmp_path / "golden").output):
        assert "1 of 2 sequences were truncated to 12 tokens" in output
        assert "2 unknown tokens" in output and "first 2 of the 3 rows" in output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": None}, "has no 'labels'"),
        ({"labels": torch.ones(2, 5)}, "'labels' has shape [2, 5]"),
        ({"input_ids": torch.full((2, 6), 4.5)}, "not exact whole numbers"),
        ({"input_ids": torch.full((2, 6), 301).bfloat16()}, "not exact whole numbers"),
        ({"position_ids": torch.zeros(2, 6)}, "also holds 'position_ids'"),
        ({"input_ids": torch.full((2, 6), 33)}, "outside the model's vocabulary"),
        ({"labels": torch.full((2, 6), -100)}, "no targets"),
        ({"attention_mask": torch.zeros(2, 6)}, "a token in every row"),
    ],
)
def test_bad_tensors_exit_with_2(tmp_path, record, changes, message):
    path = save_batch(tmp_path / "a.safetensors", **changes)
    record(path, "golden").refused(path, message)


def test_an_unreadable_file_exits_with_2_and_leaves_nothing(tmp_path, record):
    record(tmp_path / "absent.txt", "golden").refused("absent.txt", "No such file")
    (tmp_path / "a.safetensors").write_bytes(LFS_POINTER)
    record(tmp_path / "a.safetensors", "golden").refused("a.safetensors", "git lfs pull")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.safetensors", "model"]
