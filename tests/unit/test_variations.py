"""How values get into a command, and what is shown of them."""

import json
import shlex
import subprocess
import sys

import pytest

from gradsnap.hunt.variations import Variations
from gradsnap.sources.command.command import Command


def fill(given, **values):
    command = Command(given)
    return Variations(values, [command]).fill(command, (0,) * len(values))


@pytest.mark.parametrize(
    ("given", "value", "words"),
    [
        (["run", "{x}", "end"], "2 train.py --name 'a b'", ["run", "2", "train.py", "--name", "a b", "end"]),
        (["run", "{x}", ""], "", ["run", ""]),
        (["run", "{x}"], "''", ["run", ""]),
        (["run", "--size={x}"], "2 --fast", ["run", "--size=2", "--fast"]),
        (["run", '{"lr": {x}, "y": {y}}', "${x}", "{}"], 0.1, ["run", '{"lr": 0.1, "y": {y}}', "${x}", "{}"]),
        (["run", "{x}"], "{x} $HOME *", ["run", "{x}", "$HOME", "*"]),
        (["{x}", "python"], "A=1", ["env", "A=1", "python"]),
    ],
)
def test_a_value_is_split_into_words(given, value, words):
    assert fill(given, x=value).words == words


SHOW = shlex.join([sys.executable, "-Sc", "import json, sys; print(json.dumps(sys.argv[1:]))"])
ODD = ["$(echo ran)", "`echo ran`", ";", "it's", '"', "a  b", "*", "\\"]


@pytest.mark.parametrize(
    "given",
    [
        f"{SHOW} {{x}}",
        [f"{SHOW} {{x}}"],
        ["bash", "-c", f"{SHOW} {{x}}"],
        f"true \\' 'a\\' && bash -c {shlex.quote(SHOW + ' {x}')}",
        f'sh -c "{SHOW} {{x}}"',
    ],
)
def test_no_shell_runs_a_value(given):
    printed = subprocess.check_output(fill(given, x=shlex.join(ODD)).words)
    assert json.loads(printed) == ODD


def test_a_value_shows_no_more_than_its_command_would():
    vary = {
        "layout": ["1 train.py", "2 train.py --tp 2"],
        "flag": ["--size", "--token"],
        "after": ["1234", "5678"],
        "mode": ["", "--mode=quick --api-key hunter2"],
        "login": ["me:hunter3"],
    }
    command = Command(
        shlex.split("torchrun --nproc-per-node {layout} {flag} {after} {mode} s3://{login}@host")
    )
    variations = Variations(vary, [command])
    hidden = {"after": ["*** #1", "*** #2"], "login": ["*** #1"]}
    assert variations.public == vary | hidden | {"mode": ["", "--mode=*** --api-key *** #2"]}
    assert variations.shown == vary | hidden | {"mode": ["", "--mode=quick --api-key *** #2"]}
