"""What earlier releases stored and offered must go on working. Additions are free.

The goldens, plug-in and project used here come from the first release (commit ee1bc48), and are never made
again from later code. frozen/surface.txt also has what the second (commit 11a2f42) added. Each of its lines is
an owner and its names. Among a function's arguments, those before the `*` are positional, and those with `=`
are optional.
"""

import functools
import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import support
from support import ROOT, read_runs, snap_process

import gradsnap
import gradsnap.trainer

FROZEN = ROOT / "tests/compat/frozen"
PLAIN, STEPS = FROZEN / "format-1", FROZEN / "format-1-steps"
CASE = f"{FROZEN / 'case.py'}:case"


def surface(section):
    text = (FROZEN / "surface.txt").read_text().split(f"[{section}]\n")[1].split("\n\n")[0]
    return {owner: names.split() for owner, names in (line.split(":", 1) for line in text.splitlines())}


def find(path, roots):
    """`Report.tensors.checks` is the checks of a report's first tensor."""

    def step(owner, name):
        found = owner[name] if isinstance(owner, dict) else getattr(owner, name)
        return found[0] if type(found) is list else found

    return functools.reduce(step, path.split("."), roots)


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """A folder in which a user's strategy has run, and failed."""
    folder = tmp_path_factory.mktemp("release")
    (folder / "options.json").write_text(json.dumps(surface("plugin")["Context.run"]))
    options = {"strategy": f"{shutil.copy(FROZEN / 'plugin.py', folder)}:strategy", "dtype": "bf16-mixed"}
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    result = support.snap("verify", STEPS, *flags, "--device", "cpu", "--json", folder / "report.json")
    assert result.code == 1, result.output
    return folder, gradsnap.verify(STEPS, device="cpu", **options)


@pytest.fixture
def roots(failed, snap):
    folder, reports = failed
    return {
        "gradsnap": gradsnap,
        "fixture": snap,
        "Golden": gradsnap.load(STEPS),
        "Mapping": gradsnap.Mapping(),
        "Reports": reports,
        "Report": reports[0],
        "JSON": json.loads((folder / "report.json").read_text()),
    }


@pytest.mark.parametrize("name", ["format-1", "format-1-steps", "format-1-case", "format-1-experts"])
def test_its_goldens_open_whole_and_verify(name):
    result = support.snap("show", FROZEN / name, "--check")
    assert result.code == 0, result.output
    case = CASE if name.endswith("case") else None
    reports = gradsnap.verify(FROZEN / name, dtype="fp32,bf16-mixed", device="cpu", case=case)
    assert [report.verdict for report in reports] == ["pass", "pass"], "\n".join(map(str, reports))
    stored = json.loads((FROZEN / name / "manifest.json").read_text())["tensors"]
    results = {key for key in stored if re.match(r"(step\d+/)?(loss|logits|grad|input_grad|update)", key)}
    assert {tensor.name for tensor in reports[0].tensors if tensor.status == "pass"} >= results


def test_no_name_or_report_field_has_gone(roots):
    gone = []
    for path, names in surface("names").items():
        owner = find(path, roots)
        has = owner.__contains__ if isinstance(owner, dict) else functools.partial(hasattr, owner)
        gone += [f"{path}.{name}" for name in names if not has(name)]
    assert gone == []
    assert set(surface("names")["gradsnap"]) <= set(gradsnap.__all__)
    assert roots["JSON"]["schema_version"] == 1


@pytest.mark.parametrize(("path", "words"), surface("arguments").items(), ids=surface("arguments"))
def test_no_argument_has_gone_or_moved_or_become_required(roots, path, words):
    signature = inspect.signature(find(path, roots))
    names = [word.rstrip("=") for word in words if word != "*"]
    positional = names[: words.index("*")]
    assert list(signature.bind_partial(*positional).arguments) == positional
    signature.bind(**dict.fromkeys(names))
    signature.bind(**{word: None for word in words if word[-1] not in "=*"})


def test_verify_takes_all_of_its_options():
    """Its signature ends in **options, and so says nothing of these."""
    (report,) = gradsnap.verify(
        PLAIN, strategy="single", nproc=1, backend="eager", dtype="fp32", layout="packed", accumulate=2,
        rtol=None, atol=None, exact=False, strict=False, timeout=60, allow_skip=False, require_gpus=0,
        save=None, fp8_recipe="delayed", mfsdp_sharding="optim", mfsdp_output="list", cp_comm="p2p",
        pp_schedule="gpipe", device="cpu", case=None, compile=False, checkpointing=True, pack_tokens=256,
        pack_multiple=2, trust_remote_code=False, block_by_block=False, dropout=False, resume_after=None,
        resume_strategy=None, resume_nproc=None, async_save=False, optimizer=None, command=None, feed=False,
        mapping=None, resume=None,
    )  # fmt: skip
    assert report.passed, str(report)


@pytest.mark.parametrize(("command", "words"), surface("flags").items(), ids=surface("flags"))
def test_no_flag_has_gone_and_no_operand_moved(command, words):
    result = support.snap(*command.split()[1:], "--help")
    assert result.code == 0, result.output
    flags = " ".join(re.findall(r"^  (-\S+(?:(?: /)? -\S+)*)", result.output, re.M)).replace(",", "").split()
    assert [word for word in words if word.startswith("-") and word not in flags] == []
    operands = [word for word in words if not word.startswith("-")]
    usage = re.findall("[A-Z]+", result.output.splitlines()[0].partition("[OPTIONS]")[2])
    assert usage[: len(operands)] == operands


def test_pytest_keeps_its_flag_setting_and_markers(pytestconfig):
    assert pytestconfig.getoption("--snap-record") in (True, False)
    assert pytestconfig.getini("snap_goldens") == "goldens"
    assert {"snap_matrix", "snap_gpus"} <= {line.split("(")[0] for line in pytestconfig.getini("markers")}


def test_a_plugin_gets_all_of_the_documented_context(failed):
    events, options = json.loads((failed[0] / "seen.json").read_text())
    assert events == ["before_step", "around_forward", "after_backward", "after_optimizer"] * 2
    assert options == surface("plugin")["Context.run"]


def test_its_config_runs(tmp_path):
    result = support.snap("verify", "--config", FROZEN / "project/snap.toml", "--json", tmp_path / "r.json")
    assert result.code == 0, result.output
    plain, case = read_runs(tmp_path / "r.json")
    assert (plain["layout"], plain["options"]["accumulate"], len(plain["overrides"])) == ("packed", 2, 1)
    assert (plain["verdict"], case["verdict"], case["rule"]) == ("pass", "pass", "elementwise")


def test_its_lock_file_still_pins_a_golden(tmp_path):
    shutil.copytree(FROZEN / "project/goldens", tmp_path / "goldens")
    (pin,) = json.loads((tmp_path / "goldens/gradsnap.lock").read_text())["goldens"]
    # The cache knows no branch, so only the lock file can lead to this commit.
    shutil.copytree(PLAIN, tmp_path / "cache/datasets--acme--goldens/snapshots" / pin["commit"] / "plain")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    result = snap_process("show", pin["uri"], cwd=tmp_path, env=offline)
    assert result.code == 0 and pin["digest"] in result.output, result.output


def test_bad_input_exits_with_2_and_a_run_not_made_with_3(tmp_path):
    assert support.snap("verify", tmp_path / "absent").code == 2
    assert support.snap("verify", "--no-such-flag").code == 2
    assert support.snap("verify", PLAIN, "--require-gpus", 10_000).code == 3


@pytest.mark.parametrize(("interrupt", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_command_keeps_its_exit_code(tmp_path, interrupt, code):
    os.mkfifo(tmp_path / "snap.toml")
    process = subprocess.Popen(
        [sys.executable, "-m", "gradsnap", "verify"],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    with open(tmp_path / "snap.toml", "w"):  # returns once the command is reading its config
        process.send_signal(interrupt)
    assert process.wait(timeout=30) == code
