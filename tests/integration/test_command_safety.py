"""Watching a command does no harm, and one that cannot be judged says why."""

import os
import re
import shlex
import sys
import venv
from pathlib import Path

import pytest
from sandbox_support import is_running, require
from support import ROOT, TORCHRUN, snap
from warm_launcher import serve

import gradsnap
from gradsnap.observe.plan import Plan
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.supervisor import launch

TRAIN = """
import os, sys, time, torch
torch.manual_seed(0)
model = torch.nn.Linear(16, 16)
optimizer = torch.optim.Adam(model.parameters())
print("the last words")
for step in range(100):
    model(torch.randn(4, 16)).square().mean().backward()
    if step == 1:
        exec(sys.argv[1])
    optimizer.step()
"""


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    script = tmp_path_factory.mktemp("safety") / "train.py"
    script.write_text(TRAIN)
    with serve() as on:
        yield lambda code="": on(1, script, code)


@pytest.fixture(scope="module")
def golden(train, tmp_path_factory):
    return os.fspath(
        gradsnap.record(tmp_path_factory.mktemp("golden"), command=train(), calibrate="fp32", steps=3)
    )


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def python(code):
    return [sys.executable, "-c", code]


@pytest.mark.parametrize(
    ("code", "phrase"),
    [
        ("1 / 0", "crashed: it exited with code 1, after 1 of 3 optimizer steps"),
        ("os._exit(0)", "ended early, after 1 of 3"),
        ("time.sleep(600)", "hangs"),
    ],
)
def test_a_command_that_does_not_finish_is_never_a_pass(golden, train, code, phrase):
    for limit in (5, 20, 120):  # on a busy machine, a short one may end before the script gets there
        result = snap("verify", golden, "--timeout", limit, "--", *train(code))
        if phrase in result.output and "the last words" in result.output:
            break
    assert result.code == 3 and phrase in result.output and "the last words" in result.output, result.output


def test_a_difference_before_a_crash_is_a_failure(golden, train):
    result = snap("verify", golden, "--", *train("model.bias.grad *= 2; optimizer.step(); 1 / 0"))
    assert result.code == 1 and "crashed" in result.output, result.output


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        (python("print('done')"), "never stepped an optimizer"),
        ([sys.executable, "-S", "-c", ""], "started no Python that gradsnap could watch"),
        (["no-such-launcher"], "program: no-such-launcher"),
        (["sh", "-c", "kill -9 $$"], "killed by SIGKILL"),
    ],
)
def test_a_command_that_never_trains_says_so(golden, command, phrase):
    for words in (["verify", golden], ["record", "--out", "new"]):
        result = snap(*words, "--", *command)
        assert result.code == 3 and phrase in result.output and "Traceback" not in result.output, (
            result.output
        )
    assert not os.listdir()


def test_a_python_without_gradsnap_is_named_and_stopped(golden, tmp_path, monkeypatch):
    venv.create(tmp_path / "bare")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    code = "try:\n import torch\nexcept ImportError:\n open('trained', 'w')"
    result = snap("verify", golden, "--", tmp_path / "bare/bin/python", "-c", code)
    assert result.code == 3 and "bare/bin/python, which cannot import gradsnap" in result.output, (
        result.output
    )
    assert not os.listdir()


def watched(command, tmp_path):
    """The output of a command that trains nothing."""
    with launch(Command(command), Plan(1), tmp_path, 60) as running:
        running.wait()
        assert "never stepped" in running.problem and not running.crashed, running.problem
        return (running.folder / "output").read_text()


def test_the_users_sitecustomize_runs_and_trackers_are_offline(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    monkeypatch.setenv("WANDB_MODE", "online")
    code = (
        "import os, sys, sitecustomize as s; print(s.MARK, os.environ['WANDB_MODE'], 'torch' in sys.modules)"
    )
    assert watched(python(code), tmp_path) == "theirs offline False\n"


def test_a_script_that_replaces_pythonpath_is_still_watched(tmp_path):
    code = "import sys; print('gradsnap.sources.command.boot' in sys.modules)"
    assert watched(f"PYTHONPATH=. {shlex.join(python(code))}", tmp_path) == "True\n"


@pytest.mark.parametrize("start", ["spawn", "fork"])
def test_ranks_are_watched_and_torchrun_only_if_it_forks_them(tmp_path, monkeypatch, start):
    is_watched = "'gradsnap.sources.command.hooks' in sys.modules"
    (tmp_path / "rank.py").write_text(f"import sys, torch; print('rank watched', {is_watched})")
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, sys\n"
        f"if '--run-path' in sys.orig_argv: atexit.register(lambda: print('torchrun watched', {is_watched}))"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    output = watched([*TORCHRUN, f"--start-method={start}", "--run-path", tmp_path / "rank.py"], tmp_path)
    assert "rank watched True" in output and f"torchrun watched {start == 'fork'}" in output, output


def tree():
    return {
        path: (path.lstat().st_ino, path.lstat().st_mtime_ns, path.read_bytes())
        for path in Path().rglob("*")
        if path.is_file()
    }


def test_a_script_that_resumes_by_itself_does_not_resume_from_a_probe(train):
    code = "assert not os.path.exists('ckpt.pt'); torch.save(1, 'ckpt.pt'); torch.save(1, 'best.pt')"
    Path("best.pt").write_text("old")
    gradsnap.record("golden", command=train(code), calibrate="fp32")
    assert sorted(os.listdir()) == ["best.pt", "golden"] and Path("best.pt").read_text() == "old"


@pytest.mark.parametrize("guard", ["namespace", "landlock"])
def test_a_trainer_that_saves_each_step_and_rotates_leaves_an_old_checkpoint_whole(
    guard, tmp_path, monkeypatch
):
    require(guard)
    monkeypatch.setenv("GRADSNAP_GUARD", guard)
    for name in (
        "checkpoint-1/model.safetensors",
        "checkpoint-1/optimizer.pt",
        "checkpoint-500/model.safetensors",
    ):
        Path("out", name).parent.mkdir(exist_ok=True, parents=True)
        Path("out", name).write_text(f"old {name}")
    before = tree()
    flags = ["--output_dir", "out", "--save_steps", "1", "--save_total_limit", "1"]
    command = Command([sys.executable, ROOT / "tests/scripts/with_trainer.py", *flags])
    with launch(command, Plan(3), tmp_path, 300) as running:
        running.wait()
        assert (running.problem, running.guard) == (None, guard), running.output
        assert os.path.abspath("out/checkpoint-2/model.safetensors") in running.written
    assert tree() == before and sorted(os.listdir("out")) == ["checkpoint-1", "checkpoint-500"]


def test_nothing_runs_after_the_last_step_and_no_process_is_left(golden, train, monkeypatch):
    monkeypatch.setenv("GRADSNAP_VERBOSE", "1")
    script = f"(env -i setsid sleep 600 & echo daemon $!); {shlex.join(train())}; echo went$0on"
    result = snap("verify", golden, "--", "sh", "-c", script, "-")
    assert result.code == 0 and "went-on" not in result.output, result.output
    assert not is_running(int(re.search(r"daemon (\d+)", result.output)[1]))


def test_a_golden_too_large_for_the_disk_is_refused_before_it_is_written(train):
    result = snap("record", "--out", "golden", "--steps", 10**12, "--", *train())
    assert result.code == 3 and "GB free" in result.output and not os.listdir(), result.output
