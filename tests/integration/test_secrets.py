"""A golden and its reports hold nothing of a command that could be a secret."""

import json
from pathlib import Path

import pytest
from support import snap
from warm_launcher import serve

from gradsnap.sources.command.command import Command

TRAIN = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(16, 16)
optimizer = torch.optim.Adam(model.parameters())
for step in range(100):
    model(torch.randn(4, 16)).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "train.py"
    script.write_text(TRAIN)
    with serve() as on:
        yield lambda: on(1, script)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (
            "HF_TOKEN=abc python t.py --hub_token abc --api-key=abc",
            "HF_TOKEN=*** python t.py --hub_token *** --api-key=***",
        ),
        (
            "AWS_SECRET_ACCESS_KEY='a b' t logger.password=abc",
            "AWS_SECRET_ACCESS_KEY=*** t logger.password=***",
        ),
        (
            "t --data https://me:abc@host/x?sig=abc hf_abcdefghijklmnopqrstu",
            "t --data https://***@host/x?sig=*** ***",
        ),
        ("""t --config '{"api_key": "abc"}'""", """t --config '{"api_key": ***}'"""),
        ("t --tokenizer gpt2 --max_tokens 5 --use-auth --lr 1", None),
    ],
)
def test_secrets_are_left_out_of_a_commands_text(given, shown):
    assert Command(given).text == (shown or given)


def test_a_golden_and_its_reports_hold_no_secret_and_never_run_its_command(train):
    command = ["MY_TOKEN=hunter2", *train()]
    assert snap("record", "--out", "golden", "--steps", 1, "--calibrate", "fp32", "--", *command).code == 0
    result = snap("verify", "golden", "--json", "report.json", "--", *command)
    assert (
        result.code == 0
        and "MY_TOKEN=***" in json.loads(Path("golden/manifest.json").read_text())["command"]["text"]
    )
    assert (
        not any(b"hunter2" in path.read_bytes() for path in Path().rglob("*.*"))
        and "hunter2" not in result.output
    )
