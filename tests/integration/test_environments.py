"""A training environment may have an old transformers, or none. Commands and cases must not mind."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import LLAMA, ROOT, Result

FROZEN = ROOT / "tests/compat/frozen"
LEFT_OUT = ("transformers", "huggingface_hub", "tokenizers", "pyarrow", "gradsnap")
# One process runs all the commands, so that they share its import of torch.
DRIVER = """
import importlib.util, json, sys
from support import snap
assert not importlib.util.find_spec("transformers") and not importlib.util.find_spec("huggingface_hub")
results = {name: vars(snap(*words)) for name, words in json.loads(sys.argv[1]).items()}
open("results.json", "w").write(json.dumps(results))
"""


@pytest.fixture(scope="module")
def without(tmp_path_factory):
    """What each command gave in an environment that has links to all our packages but those left out."""
    folder = tmp_path_factory.mktemp("without")
    venv.create(folder / "env", symlinks=True)
    python, (packages,) = folder / "env/bin/python", (folder / "env").glob("lib/*/site-packages")
    for place in (
        path for path in map(Path, [*site.getsitepackages(), *sys.path]) if path.match("*-packages")
    ):
        for entry in place.glob("*"):
            wanted = not entry.name.startswith(LEFT_OUT) and entry.suffix != ".pth"
            if wanted and not (packages / entry.name).exists():
                (packages / entry.name).symlink_to(entry)
    (packages / "source.pth").write_text(f"{ROOT / 'src'}\n{ROOT / 'tests'}\n")
    train, case = [python, FROZEN / "train.py"], f"{FROZEN / 'case.py'}:case"
    commands = {
        "record a command": ["record", "--out", "run", "--steps", 1, "--calibrate", "fp32", "--", *train],
        "a command's bug": ["verify", "run", "--", *train, "--accumulate", 2, "--bug", "summed"],
        "verify a command": ["verify", FROZEN / "command", "--", *train],
        "record a case": ["record", "--case", case, "--out", "case", "--calibrate", "fp32"],
        "verify a case": ["verify", "case", "--case", case, "--strategy", "ddp:2"],
        "doctor": ["doctor"],
        "record a model": ["record", "--model", LLAMA, "--out", "model"],
        "verify a model": ["verify", LLAMA],
        "show": ["show", "hf://acme/goldens/llama"],
        "pull": ["pull", "hf://acme/goldens/llama"],
        "push": ["push", "run", "hf://acme/goldens/llama"],
    }
    environment = os.environ | {"PYTHONPATH": "", "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [python, "-c", DRIVER, json.dumps(commands, default=str)], cwd=folder, env=environment, check=True
    )
    return {
        name: Result(**fields) for name, fields in json.loads((folder / "results.json").read_text()).items()
    }


@pytest.mark.parametrize(
    ("command", "code", "phrase"),
    [
        ("record a command", 0, "Recorded"),
        ("a command's bug", 1, "a missing average"),
        ("verify a command", 0, "1 passed"),
        ("record a case", 0, "Recorded"),
        ("verify a case", 0, "1 passed"),
        ("doctor", 0, "no built-in Hugging Face models: needs transformers 5.6"),
        ("record a model", 3, "pip install 'transformers>=5.6'"),
        ("verify a model", 3, "pip install 'transformers>=5.6'"),
        ("show", 3, "pip install 'huggingface_hub>=1.13'"),
        ("pull", 3, "pip install 'huggingface_hub>=1.13'"),
        ("push", 3, "pip install 'huggingface_hub>=1.13'"),
    ],
)
def test_without_transformers(without, command, code, phrase):
    result = without[command]
    assert result.code == code and "Traceback" not in result.output, result.output
    assert phrase in " ".join(result.output.split()), result.output
