"""Which tokens a row gets, which are scored, and how much of the file is read for them."""

import json
import os
import subprocess
import sys
import tracemalloc

import pytest
from architectures import write_config
from data_support import CHATML, PROTEIN_TOKENS, json_lines, text_tokenizer
from support import snap
from transformers import EsmTokenizer

import gradsnap
from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.examples import Row
from gradsnap.sources.builtin.data.pipes import readable_by_ranks
from gradsnap.sources.builtin.data.rows import read_rows

TURNS = [
    {"role": role, "content": content}
    for role, content in zip(
        ["system", "user", "assistant", "user", "assistant"],
        ["Be brief", "Yes?", "Yes", "the cat", "sat"],
        strict=True,
    )
]
IN_PARTS = [
    turn | {"name": None, "content": [{"type": "text", "text": letter} for letter in turn["content"]]}
    for turn in TURNS
]


@pytest.fixture
def read(tmp_path):
    """The rows of one step, and the notes."""

    def write_and_read(content, tokenizer, name="a.jsonl", most=None, length=256):
        (tmp_path / name).write_text(content if isinstance(content, str) else json_lines(content))
        notes = []
        return read_rows(str(tmp_path / name), tokenizer, 1, most, length, notes)[0], "\n".join(notes)

    return write_and_read


@pytest.fixture
def proteins(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(PROTEIN_TOKENS))
    return EsmTokenizer(
        tmp_path / "vocab.txt", chat_template="{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
    )


def marked(tokenizer, row):
    """The row's text, with what is scored in square brackets."""
    tokens = [tokenizer.decode(token) for token in row.ids]
    return "".join(
        f"[{token}]" if scored else token for token, scored in zip(tokens, row.scored, strict=True)
    ).replace("][", "")


def each_turn(body, end=""):
    return "{% for m in messages %}" + body + "{% endfor %}" + end


@pytest.mark.parametrize(
    ("template", "scored"),
    [
        (
            each_turn("{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>"),
            ["Yes?<|end|>[Yes<|end|>]the", "[sat<|end|>]"],
        ),
        (CHATML, ["assistant\n[Yes<|end|>\n]<|start|>user", "assistant\n[sat<|end|>\n]"]),
        (
            each_turn("{{ m.role }}: {{ m.content }}</s>"),
            ["assistant:[ Yes</s>]user", "assistant:[ sat</s>]"],
        ),
        (  # the last answer is written differently, as by models that reason
            each_turn("<|start|>{{ '<think>' if loop.last }}{{ m.content }}<|end|>"),
            ["<|start|>[Yes<|end|>]<|start|>the", "<think>[sat<|end|>]"],
        ),
        (each_turn("<|start|>{{ m.content }}<|end|>", "</s>"), ["[Yes<|end|>]<|start|>", "[sat<|end|></s>]"]),
        (
            each_turn(
                "{% if m.role == 'assistant' %}{% generation %}A={{ m.content }}{% endgeneration %}"
                "{% else %}{{ m.content }}{% endif %}<|end|>"
            ),
            ["[A=Yes]<|end|>", "[A=sat]<|end|>"],
        ),
    ],
)
def test_only_the_assistant_is_scored(read, template, scored):
    tokenizer = text_tokenizer(template)
    [row], _ = read([{"messages": TURNS}], tokenizer)
    turns = IN_PARTS if "for part" in template else TURNS
    assert row.ids == tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"]
    text = marked(tokenizer, row)
    assert all(part in text for part in scored) and text.count("[") == 2, text
    [short], notes = read([{"messages": TURNS}], tokenizer, length=len(row.ids) - 3)
    assert short == Row(row.ids[:-3], row.scored[:-3]) and "1 of 1 sequences were truncated" in notes


def test_the_spellings_of_a_conversation_agree(read):
    names = {"user": "human", "assistant": "gpt"}
    shared = [{"from": names[turn["role"]], "value": turn["content"]} for turn in TURNS[1:]]
    whole = [{"messages": TURNS}, {"messages": IN_PARTS}, {"system": "Be brief", "conversations": shared}]
    last_only = [
        {"prompt": TURNS[:-1], "completion": TURNS[-1:]},
        {"messages": [*TURNS[:2], TURNS[2] | {"weight": 0}, *TURNS[3:]]},
        {"system": "Be brief", "history": [["Yes?", "Yes"]], "instruction": "the cat", "output": "sat"},
    ]
    tokenizer = text_tokenizer()
    rows, _ = read(whole + last_only, tokenizer)
    assert rows == [rows[0]] * 3 + [rows[3]] * 3 and rows[3].ids == rows[0].ids
    assert marked(tokenizer, rows[3]).partition("[")[2] == "sat<|end|>\n]"


def test_a_tool_call_is_scored_and_its_result_is_not(read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "clock"}]}
    chat = {
        "tools": '[{"name": "clock"}]',
        "messages": [TURNS[1], call, {"role": "tool", "content": "9"}, TURNS[2]],
    }
    turn = "<|start|>{{ m.tool_calls[0].name ~ '()' if m.tool_calls else m.content }}<|end|>"
    tokenizer = text_tokenizer("{{ tools[0].name }}" + each_turn(turn))
    [row], _ = read([chat], tokenizer)
    assert (
        marked(tokenizer, row).replace("<|start|>", " ").replace("<|end|>", ".")
        == "clock Yes?. [clock().] 9. [Yes.]"
    )

    check = "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
    [row], notes = read([chat], text_tokenizer(each_turn(check + turn)))
    assert all(row.scored) and "1 of 1 conversations are scored whole" in notes


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('System role not supported') }}", "chat template: System role not supported"),
        (each_turn("{{ m.role }}{{ m.text }}"), "turn 3, is left out"),
    ],
)
def test_a_template_that_cannot_write_the_chat_is_named(read, template, message):
    with pytest.raises(InputError, match=f"line 1, .*{message}"):
        read([{"messages": TURNS}], text_tokenizer(template))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "the cat", "completion": " sat"}, "<s>the cat[ sat</s>]"),
        ({"prompt": "the c", "completion": "at"}, "<s>the c[at</s>]"),
        ({"prompt": "<s>the", "completion": " cat</s>"}, "<s>the[ cat</s>]"),
        ({"prompt": "", "completion": "sat"}, "<s>[sat</s>]"),
        ({"instruction": "the", "input": "cat", "output": "sat"}, "<s>the\n\ncat\n\n[sat</s>]"),
    ],
)
def test_a_prompt_is_masked(read, record, expected):
    tokenizer = text_tokenizer(None)
    assert marked(tokenizer, read([record], tokenizer)[0][0]) == expected


def test_a_prompt_that_fills_the_row(read):
    long, short = ({"prompt": " the" * count, "completion": " cat"} for count in (50, 1))
    rows, notes = read([long, short], text_tokenizer(), length=9)
    assert [sum(row.scored) for row in rows] == [0, 2] and "1 of 2 rows have no target left" in notes
    with pytest.raises(InputError, match=r"cut to 9 tokens before its first one\. Raise --max-length"):
        read([long], text_tokenizer(), length=9)


def test_token_ids_need_no_tokenizer(read):
    records = [
        {"input_ids": [4, 5, 6, 7]},
        {"input_ids": [1, 4, 5, 1], "attention_mask": [0, 1, 1, 0], "labels": [1, -100, 5, 1]},
        {"input_ids": [4, 5], "completion_mask": [0, 1]},
    ]
    rows, notes = read(records, None, length=3)
    assert rows == [Row([4, 5, 6], [True] * 3), *[Row([4, 5], [False, True])] * 2]
    assert "1 of 3 sequences were truncated" in notes
    with pytest.raises(InputError, match="needs a tokenizer"):
        read([{"text": "a"}], None)


def test_the_tokenizer_decides_whether_case_matters(read, proteins):
    rows, notes = read("mktay\nMKtAY\nMKTAY\n", proteins, "a.txt")
    assert [row.ids for row in rows] == [proteins("MKTAY")["input_ids"]] * 3
    assert "2 of 3 rows were put in upper case" in notes and "unknown" not in notes
    assert read("mktay\n", text_tokenizer(), "a.txt")[0][0].ids == text_tokenizer()("mktay")["input_ids"]


def test_masks_with_a_tokenizer_that_gives_no_offsets(read, proteins):
    chat = [{"role": "user", "content": "MK"}, {"role": "assistant", "content": "TA"}]
    rows, _ = read([{"prompt": "MK", "completion": "TA"}, {"messages": chat}], proteins)
    assert [marked(proteins, row) for row in rows] == ["<cls>MK[TA<eos>]", "MK<eos>[TA<eos>]"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines({"text": text} for text in ["", "MK", None, "TA"])),
        ("a.csv", "id,sequence\n1,\n2,MK\n3, \n4,TA\n"),
        ("a.fasta", ">1\n>2\nMK\n>3\n>4\nTA\n"),
    ],
)
def test_empty_rows_are_skipped_and_the_first_row_is_shown(read, proteins, name, content):
    rows, notes = read(content, proteins, name)
    assert [row.ids for row in rows] == proteins(["MK", "TA"])["input_ids"]
    assert "Skipped 2 empty rows" in notes and "first row is 'MK'" in notes


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.txt", '{"text": "a"}\n', "looks like JSON"),
        ("a.txt", "1\tgood\n0\tbad\n", "looks like a table"),
        ("a.jsonl", json_lines([{"messages": TURNS, "text": "a"}]), "also be read with --column messages"),
    ],
)
def test_another_reading_is_mentioned(read, name, content, note):
    assert note in read(content, text_tokenizer(), name)[1]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_line_gives_the_tokens_of_the_whole(read, side):
    line, tokenizer = " ".join(map(str, range(110_000))), text_tokenizer(truncation_side=side)
    rows, notes = read(f"{line}\nthe cat\n", tokenizer, "a.txt")
    assert [row.ids for row in rows] == tokenizer([line, "the cat"], truncation=True, max_length=256)[
        "input_ids"
    ]
    assert "1 of 2 sequences were truncated" in notes


@pytest.mark.parametrize(
    ("name", "start", "repeated", "count"),
    [
        ("a.txt", "", "the cat\n", 32),
        ("a.csv", "id,text\n", "1,the cat\n", 32),
        ("a.jsonl", "", '{"text": "the cat"}\n', 32),
    ],
    ids=lambda value: str(value)[:16],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, start, repeated, count):
    path, tokenizer = tmp_path / name, text_tokenizer()
    path.write_text(start + repeated * (2**25 // len(repeated)))
    tracemalloc.start()
    try:
        [rows] = read_rows(str(path), tokenizer, 1, None, 64, [])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        path.unlink()
    assert len(rows) == count and peak < 2**24


def test_damage_past_the_batch_does_not_matter(read):
    rows, notes = read(json_lines([{"text": "the cat"}] * 40) + '{"text": "cut', text_tokenizer())
    assert len(rows) == 32 and "Only the first 32 rows of the data are used" in notes


def test_a_chat_table_records_and_verifies(tmp_path):
    tokenizer = text_tokenizer()
    model = write_config(tmp_path / "model", "llama", num_hidden_layers=1, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    chats = [TURNS, TURNS[1:3], TURNS[:2]]
    cells = (json.dumps(chat).replace('"', '""') for chat in chats)
    (tmp_path / "a.csv").write_text("id,dialog\n" + "".join(f'1,"{cell}"\n' for cell in cells))
    golden, data = tmp_path / "golden", ["--data", tmp_path / "a.csv", "--column", "dialog"]
    result = snap("record", "--model", model, *data, "--out", golden, "--calibrate", "fp32")
    assert result.code == 0, result.output
    labels = gradsnap.load(golden).batch()["labels"]
    assert [tokenizer.decode(row[row != -100]) for row in labels] == [
        "Yes<|end|>\nsat<|end|>\n",
        "Yes<|end|>\n",
        "",
    ]
    for output in (result.output, snap("show", golden).output):
        assert "first row is system 'Be brief', user 'Yes?'" in " ".join(output.split())
    assert snap("verify", golden).code == 0


def test_an_endless_pipe_reaches_a_rank(tmp_path):
    model = write_config(tmp_path / "model", "esm", num_hidden_layers=1)
    (model / "vocab.txt").write_text("\n".join(PROTEIN_TOKENS))
    with subprocess.Popen(["yes", '{"sequence": "MKTAY"}'], stdout=subprocess.PIPE) as endless:
        data = f"/dev/fd/{endless.stdout.fileno()}"
        golden = gradsnap.record(tmp_path / "golden", model=model, data=data, calibrate="fp32")
        endless.kill()
    assert golden.batch()["input_ids"].shape == (32, 7)


def test_a_silent_pipe_does_not_hold_up_a_failure():
    reading, writing = os.pipe()
    with pytest.raises(InputError, match=f"^/dev/fd/{reading}, line 1, is not JSON"):  # noqa: SIM117
        with readable_by_ranks(f"/dev/fd/{reading}") as data:
            os.write(writing, b'{"text": oops}\n' * 40)
            read_rows(data, None, 1, None, 8, [])
    with readable_by_ranks(f"/dev/fd/{reading}") as data:  # and now nobody reads it
        assert os.path.exists(data)
    assert not os.path.exists(data)
    os.close(reading)
    os.close(writing)


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_standard_input_reaches_another_process(tmp_path, name):
    script = (
        "import subprocess, sys; from gradsnap.sources.builtin.data.pipes import readable_by_ranks\n"
        "with readable_by_ranks(sys.argv[1]) as path: subprocess.run(['cat', path], stdin=subprocess.DEVNULL)"
    )
    content, command = os.urandom(300_000), [sys.executable, "-c", script, name]
    assert subprocess.run(command, input=content, capture_output=True).stdout == content
    (tmp_path / "a").write_bytes(content)
    with (tmp_path / "a").open() as file:
        assert subprocess.run(command, stdin=file, capture_output=True).stdout == content
