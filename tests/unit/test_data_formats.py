"""Tables, JSON and sequence formats give the right rows under any name, or a message that names the cause."""

import csv
import gzip
import io
import json

import pyarrow
import pytest
from data_support import json_lines, read_examples
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.corpus import SENTENCES
from gradsnap.sources.builtin.data.examples import Chat, Pair, Row

TEXTS = ['"No," she said; twice.', "two\nlines\n\nand a gap", "  indented | and\ttabbed", "007", "NA"]
SEQUENCES = ["MKTAYIAKQRQISFVKSHFSRQ", "MSDNGPQNQRNAPRITF"]
A, B = SEQUENCES
TURNS = [{"role": "user", "content": "It's late"}, {"role": "assistant", "content": "Yes"}]
UNFAMILIAR = ["a.dat", "a", "a.txt"]


def table(rows, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows(rows)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, column=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(tmp_path / name, column)

    return write_and_read


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", *UNFAMILIAR])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_cells_come_back_as_written(read, name, delimiter):
    rows = [[number, text, "1,5"] for number, text in enumerate(TEXTS)]
    assert read(name, table([["id", "Text", "score"], *rows], delimiter).encode("utf-8-sig")) == TEXTS
    assert read(name, table([["id", "review body", "score"], *rows], delimiter), "review body") == TEXTS


@pytest.mark.parametrize("name", ["a.csv", *UNFAMILIAR])
@pytest.mark.parametrize(
    "content",
    [
        f"sequence\n{A}\n{B}\n",
        f"```csv\nsequence,id\n{A},1\n{B},2\n```\n",
        f"Unnamed: 0,2024,Sequence\n0,a,{A}\n1,b,{B}\n",
        f",sequence\n0,{A}\n1,{B}\n",
        f"id, sequence\n1, {A}\n2, {B}\n",
        f"sep=;\nid;sequence\n1;{A}\n2;{B}\n",
        f"Export of 3 May\n\n# checked, twice\nid,sequence\n1,{A}\n2,{B}\n,\n",
        f"id,sequence\n1,{A}\n\ufeffid,sequence\n2,{B}\n3,\n",
        f'Entry\tName\tSequence\nP1\t"Odd" one\t{A}\nP2\t5" long\t{B}\n',
        f"| id | sequence |\n| --- | :--- |\n| 1 | {A} |\n| 2 | {B} |\n",
    ],
)
def test_untidy_tables(read, name, content):
    assert read(name, content) == SEQUENCES


def save_columnar(kind, rows):
    data, file = pyarrow.Table.from_pylist(rows), io.BytesIO()
    if kind == "parquet":
        parquet.write_table(data, file, row_group_size=1)
    else:
        with getattr(pyarrow.ipc, f"new_{kind}")(file, data.schema) as writer:
            writer.write_table(data, max_chunksize=1)
    return file.getvalue()


SAVERS = {
    "a.jsonl": json_lines,
    "a.json": json.dumps,
    "indented.dat": lambda rows: json.dumps(rows, indent=2),
    "indented.txt": lambda rows: json.dumps(rows, indent=2),
    "pasted": lambda rows: f"```json\n// two rows\n{json_lines(rows)}```",
    "from pandas.csv": lambda rows: table([rows[0], *(row.values() for row in rows)]),
    "a.parquet": lambda rows: save_columnar("parquet", rows),
    "a.feather": lambda rows: save_columnar("file", rows),
    "a.arrow": lambda rows: save_columnar("stream", rows),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    ("row", "column", "expected"),
    [
        ({"id": 1, "text": "a b"}, None, "a b"),
        ({"text": "a b", "body": "c"}, "body", "c"),
        ({"prompt": "a", "completion": " b"}, None, Pair("a", " b")),
        ({"question": "a", "answer": "b"}, "question,answer", Pair("a", "b")),
        ({"messages": TURNS}, None, Chat(TURNS, [1])),
        ({"dialog": TURNS}, "dialog", Chat(TURNS, [1])),
        ({"prompt": TURNS[:1], "completion": TURNS[1:]}, None, Chat(TURNS, [1])),
        ({"prompt": "It's late", "chosen": TURNS}, "prompt,chosen", Chat(TURNS, [1])),
        ({"instruction": "It's late", "input": "", "output": "Yes"}, None, Chat(TURNS, [1], None, False)),
        ({"input_ids": [4, 5], "labels": [-100, 5]}, None, Row([4, 5], [False, True])),
    ],
)
def test_every_schema_in_every_format(read, name, row, column, expected):
    assert read(name, SAVERS[name]([row, row]), column) == [expected, expected]


def test_json_lines_of_bare_lists_and_strings(read):
    assert read("a", json_lines([[4, 5], [6]])) == [Row([4, 5], [True, True]), Row([6], [True])]
    assert read("a", json_lines([TURNS, TURNS])) == [Chat(TURNS, [1])] * 2
    assert read("a", json_lines(TEXTS)) == read("b", json.dumps(TEXTS)) == TEXTS


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.text().map("x{}".format), min_size=1), st.sampled_from([None, 1]))
def test_any_text_survives_json(tmp_path_factory, texts, indent):
    path = tmp_path_factory.getbasetemp() / "texts.json"
    rows = [{"n": -1.5e-7, "text": text, "more": [True, None, float("-inf")]} for text in texts]
    for content in (json.dumps(rows, indent=indent), json_lines(rows)):
        path.write_text(content)
        assert read_examples(path) == texts


@pytest.mark.parametrize("name", ["a.fastq", *UNFAMILIAR])
def test_fastq_whose_scores_look_like_headers(read, name):
    assert read(name, "@one\nacgt\n+\n@III\n@two\nGG\nTTA\n+two\n+I\n@II\n") == ["ACGT", "GGTTA"]


@pytest.mark.parametrize("name", UNFAMILIAR)
@pytest.mark.parametrize(
    "lines",
    [
        SENTENCES,
        ["Well, hello", "Oh, goodbye", "Yes, text"],
        ["int a = 1;", "int b = 2;"],
        ["sample text 1", "sample text 2"],
        ["[1] A first source", "[2] A second"],
        ['["Quoted"] and more', "{braces}"],
        ["@you hello there", "@me goodbye", "+"],
        ["a list of words", "text", "sequence", "more"],
        ["PAR1 is a gene", "PAR2 too"],
    ],
)
def test_prose_stays_prose(read, name, lines):
    assert read(name, "\n".join(lines)) == list(lines)


@pytest.mark.parametrize("name", ["a.fasta", *UNFAMILIAR])
@pytest.mark.parametrize(
    ("format_name", "content"),
    [
        ("GenBank", "LOCUS       AB000001    22 aa    linear\nORIGIN\n        1 mktayiakqr\n//\n"),
        ("EMBL", f"ID   A_HUMAN   Reviewed;   22 AA.\nAC   P00001;\nSQ   SEQUENCE\n     {A}\n//\n"),
        ("Stockholm", f"# STOCKHOLM 1.0\none {A}\n//\n"),
        ("Clustal", f"CLUSTAL W (1.83) multiple sequence alignment\n\none {A}\n"),
        ("PHYLIP", f" 2 22\none       {A}\ntwo       {A}\n"),
        ("NEXUS", "#NEXUS\nbegin data;\n"),
        ("PIR", f">P1;one\nA protein\n{A}*\n"),
        ("PDB", "REMARK   1\nATOM      1  N   MET A   1      27.340  24.430   2.614\n"),
        ("mmCIF", "data_1ABC\n#\n_entry.id 1ABC\n"),
        ("SAM", "@HD\tVN:1.6\n"),
        ("VCF", "##fileformat=VCFv4.2\n"),
    ],
)
def test_other_sequence_formats_are_refused(read, name, format_name, content):
    with pytest.raises(InputError, match="Convert its sequences to FASTA"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.txt", f"id\tprotein\n1\t{A}\n", None, "names 'id', 'protein'. Choose with --column"),
        ("a.txt", f"id, protein\n1, {A}\n2, {B}\n", None, "names 'id', 'protein'"),
        ("a.txt", "id,body\n1,well, no\n2,yes\n", None, "line 2, has more cells"),
        ("a.txt", "id,text\n1,well, no\n2,well, yes\n", None, "line 2, has more cells"),
        ("a.csv", f"{A}\n{B}\n", None, "add a header"),
        ("a.csv", "id,kind,body\n1,text,hello\n2,image,there\n", None, "names 'id', 'kind', 'body'"),
        ("a.csv", "text,sequence\na kinase,MKT\n", None, 'both "text" and "sequence"'),
        ("a.csv", "body,body\na,b\n", "body", 'two columns "body"'),
        ("a.csv", "id,body\n1,a\n", "bdy", "Did you mean 'body'?"),
        ("a.csv", "id,text\n1,fine\n2,well, no\n", None, "line 3, has more cells"),
        ("a.csv", "id,text\n1,broken\nin two\n", None, "line 3, has fewer cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', None, "line 2, has a quote out of place"),
        ("a.dat", f"1,{A}\n2,{B}\n", None, "a table with no header"),
        ("a.dat", f"id sequence\n1  {A}\n2  {B}\n", None, "spaces between its columns"),
        ("a.dat", '<?xml version="1.0"?>\n<uniprot/>\n', None, "is XML"),
        ("a.dat", f">one\n{A}\n>two\nMK1\n", None, "line 4: '1' is not a residue"),
        ("a.dat", "{'text': 'a'}\n", None, "line 1, is not JSON"),
        ("a.txt", "a line\n", "text", "Drop --column"),
        ("a.fq", "@one\nACGT\n+\nII\n", None, "line 1, does not start a FASTQ record"),
        ("a.xlsx", b"PK\x03\x04", None, "Save it as CSV"),
        ("a.parquet", "<html>Not found</html>", None, "as Parquet"),
        ("a.parquet", save_columnar("parquet", [{"text": "a"}])[:-9], None, "that the file is whole"),
        ("a.arrow", save_columnar("stream", [{"text": "a" * 99}])[:-40], None, "that the file is whole"),
        ("a.parquet.gz", gzip.compress(save_columnar("parquet", [{"text": "a"}])), None, "a plain file"),
        ("a.parquet", save_columnar("parquet", [{"id": 1, "body": "a"}]), None, "'id', 'body'"),
        ("a.parquet", save_columnar("parquet", [{"text": 7}]), None, 'row 1, has 7 as "text"'),
        ("a.json", '{"data": [{"text": "a"}]}', None, "save that list alone"),
        ("a.json", '{"text": ["a", "b"]}', None, "one row in each record"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', None, "is not JSON (Expecting ',' delimiter: line 2"),
        ("a.json", '{\n"text": "a"\n}\n{\n"text": "b"\n}\n', None, "`jq -c .`"),
        ("a.bin", save_columnar("parquet", [{"text": "a"}]), None, "a file named .parquet"),
        ("a.arrow.gz", gzip.compress(save_columnar("stream", [{"text": "a"}])), None, "unpack it"),
        ("a.jsonl", '["a", "b"]\n["c", "d"]\n', None, "is not JSON (Extra data: line 2"),
        ("a.jsonl", '{"input_ids": [4, 5], "labels": [5, -100]}', None, "unshifted"),
        ("a.jsonl", '{"input_ids": [4, 5], "attention_mask": [1]}', None, "2 token ids and 1"),
        ("a.jsonl", '{"input_ids": [4, 5.5]}', None, 'has 5.5 in "input_ids"'),
        ("a.jsonl", '{"messages": [{"role": "judge", "content": "a"}]}', None, "the role 'judge'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}, "b"]}', None, "turn 2, lacks"),
        ("a.jsonl", '{"messages": [{"role": "user", "text": "a"}]}', None, "turn 1, lacks"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', None, "'image'"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_an_unclear_file_is_refused_by_name(read, tmp_path, name, content, column, message):
    with pytest.raises(InputError) as refusal:
        read(name, content, column)
    assert str(tmp_path / name) in str(refusal.value) and message in str(refusal.value)
