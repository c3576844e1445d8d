"""One run's trouble, or another process at the same work, costs nothing else."""

import shutil
import subprocess
import sys

import pytest
from hub_support import PULLED, URI, content, hub, refusing, repo  # noqa: F401
from support import ESM, LLAMA, read_runs, snap

PLUG_INS = """
def doubles(model, context):
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient * 2)
    return model

def forgets(model, context):
    pass
"""


def test_a_broken_plug_in_is_one_run_that_could_not_run(tmp_path):
    (plug := tmp_path / "plug.py").write_text(PLUG_INS)
    strategies = f"{plug}:misspelt,{plug}:doubles,{plug}:forgets,single"
    result = snap("verify", LLAMA, "--strategy", strategies, "--json", tmp_path / "runs.json")
    runs = read_runs(tmp_path / "runs.json")
    assert (result.code, [run["verdict"] for run in runs]) == (1, ["error", "fail", "error", "pass"])
    assert "defines no 'misspelt'" in result.output and "It must return the model" in result.output
    assert snap("verify", LLAMA, "--strategy", f"{plug}:forgets").code == 3
    snap("verify", LLAMA, "--strategy", f"{plug}:misspelt").refused("defines no 'misspelt'")


@pytest.mark.parametrize("other", [LLAMA, ESM], ids=["same", "different"])
def test_a_pull_that_another_overtakes(hub, repo, other):  # noqa: F811
    def overtake(honest):
        shutil.copytree(other, PULLED)
        return honest()

    hub.inject(r"GET .*\.safetensors", overtake, times=1)
    result = snap("pull", URI)
    assert result.code == (0 if other == LLAMA else 2), result.output
    assert content(PULLED) == content(other) and [path.name for path in PULLED.parent.iterdir()] == ["tiny"]


def test_pulls_at_once(repo):  # noqa: F811
    command = [sys.executable, "-m", "gradsnap", "pull", URI]
    pulls = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    errors = [pull.communicate()[1] for pull in pulls]
    assert [pull.returncode for pull in pulls] == [0, 0, 0], errors
    assert content(PULLED) == content(LLAMA)


def test_a_full_account_is_not_blamed_on_the_uri(hub):  # noqa: F811
    hub.inject("POST .*/(preupload|commit)/", refusing(402, "Storage quota exceeded"))
    result = snap("push", LLAMA, URI)
    result.refused("asks for payment", "Storage quota exceeded", "/settings/billing")
    assert "Check the URI" not in result.output
