"""What the second release (commit 11a2f42) recorded verifies as it did there, and still catches bugs.

The goldens and command-report.json come from that release, and are never made again from later code.
The counts are those that it printed.
"""

import json

import pytest
from support import ROOT, read_runs, snap
from warm_launcher import serve

import gradsnap

FROZEN = ROOT / "tests/compat/frozen"
# The script's flags, the tensors that match, and how many of those are sketched.
COMMANDS = {
    "command": ("", 20, 0),
    "command-sketched": ("--width 96", 20, 4),
    "command-experts": ("--experts 4", 32, 0),
}
MODELS = {"sketched": (14, 3), "adapter": (16, 0)}


@pytest.fixture(scope="module")
def train():
    with serve() as on:
        yield lambda flags: on(1, FROZEN / "train.py", *flags.split())


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def outcome(report):
    return report.verdict, [tensor.status for tensor in report.tensors], report.sketched


@pytest.mark.parametrize("name", [*COMMANDS, *MODELS])
def test_every_byte_is_sound(name):
    result = snap("show", FROZEN / name, "--check")
    assert result.code == 0, result.output


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_golden_verifies(train, name):
    flags, matching, sketched = COMMANDS[name]
    (report,) = gradsnap.verify(FROZEN / name, command=train(f"{flags} --accumulate 2"))
    assert outcome(report) == ("pass", ["pass"] * matching, sketched), str(report)


@pytest.mark.parametrize(
    ("name", "bug", "wrong"),
    [
        ("command-sketched", "no-decay", "update/mix.weight"),
        ("command-experts", "router", "grad/mix.experts.1.weight"),
    ],
)
def test_a_commands_golden_catches_a_bug(train, name, bug, wrong):
    (report,) = gradsnap.verify(FROZEN / name, command=train(f"{COMMANDS[name][0]} --bug {bug}"))
    assert report.verdict == "fail", str(report)
    assert wrong in {tensor.name for tensor in report.tensors if tensor.status == "fail"}, str(report)


def test_a_commands_report_says_what_it_said_and_drift_reads_the_old_one(train):
    command = train("--accumulate 2 --bug summed")
    result = snap("verify", FROZEN / "command", "--json", "new.json", "--", *command)
    assert result.code == 1, result.output
    (old,), (new,) = read_runs(FROZEN / "command-report.json"), read_runs("new.json")
    assert new.keys() >= old.keys() and new["options"].keys() >= old["options"].keys()
    for field in ("verdict", "nproc", "dtype", "observed_dtype", "rule", "first_step"):
        assert new[field] == old[field], field
    assert new["diagnosis"][0]["cause"] == old["diagnosis"][0]["cause"]
    was, now = ({tensor["name"]: tensor["status"] for tensor in run["tensors"]} for run in (old, new))
    assert now.items() >= was.items()

    # Runs are paired by their names, and this one's holds the launcher.
    with open("new.json", "w") as file:
        renamed = new | {"id": old["id"], "verdict": "pass"}
        json.dump({"schema_version": 1, "exit_code": 0, "runs": [renamed], "left_out": []}, file)
    result = snap("drift", FROZEN / "command-report.json", "new.json")
    assert result.code == 1 and old["id"] in result.output, result.output


@pytest.mark.parametrize("name", MODELS)
def test_a_models_golden_verifies(name):
    matching, sketched = MODELS[name]
    (report,) = gradsnap.verify(FROZEN / name, device="cpu")
    assert outcome(report) == ("pass", ["pass"] * matching, sketched), str(report)


@pytest.mark.parametrize("name", MODELS)
def test_a_models_golden_catches_one_gradient_that_is_a_little_large(name):
    golden = gradsnap.load(FROZEN / name)
    model = golden.build_model()
    model(**golden.batch()).loss.backward()
    assert golden.check(model).passed
    next(p for key, p in model.named_parameters() if "up_proj" in key and p.requires_grad).grad.mul_(1.01)
    report = golden.check(model)
    (wrong,) = [tensor.name for tensor in report.tensors if tensor.status == "fail"]
    assert report.verdict == "fail" and "up_proj" in wrong
