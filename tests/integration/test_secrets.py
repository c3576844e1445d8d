"""A golden and its reports hold nothing of a command that could be a secret."""

import json
import os
import shlex
import shutil
import string
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from hub_server import Hub
from hypothesis import given, settings
from hypothesis import strategies as st
from support import read_runs, snap
from warm_launcher import serve

import gradsnap
from gradsnap.api.command_names import describe_command
from gradsnap.api.config import read_config
from gradsnap.api.settings import Matrix
from gradsnap.api.updating import plan_updates
from gradsnap.golden.manifest import dump_manifest
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.redaction import redact
from gradsnap.hub.card import golden_card
from gradsnap.hub.uri import parse_uri
from gradsnap.judge.rules import Rule
from gradsnap.reports import github, html_report, json_report, junit_report, markdown_report
from gradsnap.reports.report import Report
from gradsnap.sources.command.command import Command

TRAIN = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(16, 16)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(100):
    (model(torch.randn(4, 16)).square().mean() * (2 if "doubled" in sys.argv else 1)).backward()
    optimizer.step()
"""
CRASH = ["sh", "-c", "echo it printed $PRINTED; exit 1"]
FORMATS = (json_report, html_report, junit_report, markdown_report)
# Where a secret may stand: in place of the @.
PLACES = [
    ["@"], ["--name", "@"], ["--name=@"], ["-x", "@"], ["-p@"], ["NAME=@"], ["+a.b=@"], ["--set", "a=@"],
    ["--name", "@=="], ["@="], ["--name", "@=x"], ["--token", "--@"], ["--config", '{"a": ["@"]}'],
    ["--name", "x: @"], ["--url", "https://me:@/x"], ["--url", "https://host/@/x.py"], ["--out", "/data/@"],
    ["--name", "@.json"], ["-c", "login('@')"], ["-m", "@"], ["sh", "-c", "a --name '@' && @"], ["cd", "@"],
    ["&&", "@"], ["--name", "a\n@"], ["--lr", "1"], ["--"], ["--name", "it's @"],
]  # fmt: skip


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRINTED", "hunter1")


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    script = tmp_path_factory.mktemp("secrets") / "train.py"
    script.write_text(TRAIN)
    with serve() as on:
        yield lambda name: ["PGPASSWORD=hunter2", *map(str, on(1, script)), "--name", name]


@pytest.fixture(scope="module")
def golden(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("golden")
    return os.fspath(gradsnap.record(out, command=train("hunter3"), steps=1, calibrate="fp32"))


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc-per-node=2 a/t.py --lr 3e-4 --amp bf16 --max_tokens 512", None),
        ("accelerate launch --config_file here.yaml t.py model.tied=False +seed=3 && sh after.sh", None),
        ("cd sub && /opt/env/bin/python3.11 -m torch.distributed.run -m my.train --config below.toml", None),
        ("torchrun --nproc-per-node 4 -m my.train -m x", "torchrun --nproc-per-node 4 -m my.train -m ***"),
        ("python tool -m x; python -u tool -m x", "python *** -m *** ; python -u *** -m ***"),
        ("torchrun --standalone && sh -m x", "torchrun --standalone && sh -m ***"),
        ("bash -c 'python t.py --name x --lr 1'", "bash -c 'python t.py --name *** --lr 1'"),
        ("python t.py --model gpt2 --config absent.yaml", "python t.py --model *** --config ***"),
        ("PIN=1234 python t.py --db-pwd 1234 -p 12 --id 123456", "PIN=*** python t.py --db-pwd *** -p *** --id ***"),
        ("python -c 'print(1)' -pabc a.b=c", "python -c *** -p*** a.b=***"),
        ("python t.py --name 'never closed", "python t.py --name ***"),
    ],
)  # fmt: skip
def test_files_keep_what_is_plainly_harmless(typed, kept):
    Path("sub").mkdir()
    for name in ("here.yaml", "sub/below.toml"):
        Path(name).touch()
    assert Command(typed).text == (kept or typed) == redact(kept or typed)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    places=st.lists(st.sampled_from(PLACES), min_size=1, max_size=5),
    tail=st.text(string.ascii_letters + string.digits + "_-/+!$ '\"", max_size=12),
    form=st.sampled_from([list, shlex.join]),
)
def test_no_value_reaches_a_file(places, tail, form):
    words = [word.replace("@", f"Zq7x{tail}") for place in places for word in place]
    command = Command(form(["A=Zq7x", "python", "train.py", *words]), "Zq7x" if len(words) % 2 else None)
    fields = describe_command(Matrix("golden", {}, Rule()), command, None, False, resume=command)
    reports = [Report(reason="It crashed.", output="Zq7x", **fields)]
    with pytest.raises(gradsnap.CouldNotRun) as raised:
        reports[0].raise_for_failure()
    texts = [
        command.text,
        str(raised.value),
        *github.annotations(reports),
        *(f.render(reports) for f in FORMATS),
    ]
    assert all("train.py" in text and "q7x" not in text for text in texts)


@pytest.mark.parametrize("form", [str, shlex.split])
@pytest.mark.parametrize(
    "arguments",
    [
        "HF_TOKEN=abc --hub_token abc --api-key=abc", "AWS_SECRET_ACCESS_KEY='abc d' logger.password=abc",
        "https://me:abc@host/x?sig=abc hf_abcdefghijklmnopqrstu", """'{"api_key": "abc"}'""",
        "PGPASSWORD=abc --hfToken abc --db-pwd abc", "--notify https://hooks.example.invalid/T0/abc",
        "'https://host/d?access_token=abc'", "-H 'x-api-key: abc'", "postgres://me:p@abc@host/db",
    ],
)  # fmt: skip
def test_the_terminal_hides_what_looks_like_a_secret_and_no_more(arguments, form):
    harmless = "--tokenizer gpt2 --max_tokens 5 --use-auth --data https://host/a.txt"
    shown = Command(form(f"python t.py {arguments} {harmless}")).shown
    assert "abc" not in shown and shown.endswith(harmless)


def test_a_real_run_shows_on_the_terminal_what_no_file_holds(golden, train, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    commands = [train("hunter3"), train("doubled"), CRASH]
    entries = (f'[[matrix]]\ngoldens = "{golden}"\ncommand = {json.dumps(words)}\n' for words in commands)
    Path("snap.toml").write_text("".join(entries))
    result = snap("verify", "--json", "r.json", "--html", "r.html", "--junit", "r.xml", "--markdown", "r.md")
    same, doubled, crashed = read_runs("r.json")
    assert [run["verdict"] for run in (same, doubled, crashed)] == ["pass", "fail", "error"], result.output
    assert doubled["id"] == same["id"] + " #2" and f"  run: {doubled['id']}\n" in result.output
    assert "it printed hunter1" in result.output and "--name doubled" in result.output
    assert "hunter2" not in result.output and "output" not in crashed
    assert not any("hunter" in line for line in result.output.splitlines() if line.startswith("::"))
    files = [*Path().glob("r.*"), Path("summary.md"), *Path(golden).iterdir()]
    assert [path for path in files if b"hunter" in path.read_bytes()] == []


def test_an_exception_shows_the_output_and_pytests_junit_file_does_not(golden):
    with pytest.raises(gradsnap.CouldNotRun) as raised:
        gradsnap.verify(golden, command=CRASH).raise_for_failure()
    assert "hunter1" in "".join(traceback.format_exception(raised.value)) and "hunter1" in raised.value.output
    Path("test_it.py").write_text(
        f"import gradsnap, os\nCRASH = ['A=' + os.environ['PRINTED'], *{CRASH!r}]\n"
        f"def test_verify(snap):\n    snap.verify({golden!r}, command=CRASH)\n"
        "def test_record():\n    gradsnap.record('new', command=CRASH)\n"
    )
    words = [sys.executable, "-m", "pytest", "--junitxml=r.xml", "-o", "junit_logging=all", "-vv"]
    printed = subprocess.run(words, capture_output=True, text=True).stdout
    junit = Path("r.xml").read_text()
    assert printed.count("it printed hunter1") == 2 and "crashed" in junit and "hunter1" not in junit


def test_update_takes_a_command_with_hidden_values_only_if_it_passes(golden, train):
    def planned(name):
        Path("snap.toml").write_text(f'[[matrix]]\ngoldens = "{golden}"\ncommand = {json.dumps(train(name))}')
        (request,) = plan_updates(read_config(None), (), {"timeout": None})[0].values()
        return request.command.given

    assert planned("hunter3") == train("hunter3")
    with pytest.raises(gradsnap.InputError, match=r"does not pass.*`reference`"):
        planned("doubled")


def test_a_secret_in_an_old_golden_goes_no_further(golden, monkeypatch):
    old = Path(shutil.copytree(golden, "old"))
    manifest = read_manifest(old)
    manifest.command.text = "python train.py --db-pwd hunter4 --name hunter5"
    (old / "manifest.json").write_text(dump_manifest(manifest))
    card = golden_card(parse_uri("hf://me/goldens/old"), old, manifest)
    for text in (card, snap("show", old).output, snap("update", old).output):
        assert "train.py --db-pwd *** --name ***" in text and "hunter" not in text
    with Hub() as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        snap("push", old, "hf://me/goldens/old").refused("seems to have a secret", "Record it again")
    assert not hub.log
    snap("record", "--from", old, "--out", "new").refused("recorded from a command")
    Path("snap.toml").write_text(f'[[matrix]]\ngoldens = "old"\ncommand = "{manifest.command.text}"')
    assert (
        plan_updates(read_config(None), (), {"timeout": None})[0][old].command.given == manifest.command.text
    )


def test_drift_pairs_whole_commands_with_those_whose_values_are_hidden():
    def write(path, runs):
        options = [{"command": name.removesuffix(" #2")} for name in runs]
        reports = [
            Report(f"g -- {name}", "g", runs[name], options=o) for name, o in zip(runs, options, strict=True)
        ]
        Path(path).write_text(json_report.render(reports))

    write(
        "old.json",
        {"python t.py --db-pwd hunter1 --model a": "pass", "python t.py --db-pwd hunter2 --model b": "pass"},
    )
    write(
        "new.json",
        {"python t.py --db-pwd *** --model ***": "pass", "python t.py --db-pwd *** --model *** #2": "fail"},
    )
    result = snap("drift", "old.json", "new.json")
    assert (
        "--db-pwd *** --model *** #2: pass -> fail" in result.output
        and "2 runs in both: 1 changed" in result.output
    )
    assert "hunter" not in snap("drift", "new.json", "old.json").output
