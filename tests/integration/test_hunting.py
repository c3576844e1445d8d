"""--vary, through the real command."""

import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import ROOT, snap, wait_until
from warm_launcher import serve

import gradsnap
from gradsnap.observe.plan import Plan
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.supervisor import is_rejection, launch

SCRIPT = ROOT / "tests" / "scripts" / "with_flags.py"
RECORDING = {"steps": 1, "calibrate": "fp32"}
FILES = ("json", "html", "markdown", "junit")
TO_FILES = [word for name in FILES for word in (f"--{name}", f"report.{name}")]


@pytest.fixture(scope="module")
def train():
    with serve() as on:
        yield lambda words="": on(1, SCRIPT, *words.split())


@pytest.fixture(scope="module")
def golden(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    gradsnap.record(folder, command=train(), **RECORDING)
    return folder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def one_at_a_time(monkeypatch):
    """Each run beside the first costs an import of torch, and the order in which runs end can change their number."""
    monkeypatch.setattr("gradsnap.hunt.pool.usable_cores", lambda: 1)


def vary(**values):
    return [word for name in values for value in values[name] for word in ("--vary", f"{name}={value}")]


def read_report():
    return json.loads(Path("report.json").read_text())


def test_among_32_combinations_two_bugs_are_each_narrowed_to_their_two_flags(golden, train, one_at_a_time):
    values = {name: ["", f"--{name}"] for name in ("recompute", "accumulate", "fused", "foreach", "zeros")}
    values["recompute"][1] += " --api-key hunter2"
    command = train("--plant " + " ".join(f"{{{name}}}" for name in values))
    result = snap("verify", golden, *vary(**values), *TO_FILES, "--", *command)
    report = read_report()
    assert result.code == report["exit_code"] == 1 and len(report["runs"]) < 20, result.output
    assert {found["diagnosis"][0]["cause"]: found["needs"] for found in report["findings"]} == {
        "scale": {"recompute": "--recompute --api-key *** #2", "accumulate": "--accumulate"},
        "optimizer": {"fused": "--fused", "zeros": "--zeros"},
    }
    assert result.output.count("rerun:") == 2 and "38 of 40 pairs" in result.output
    texts = [result.output, *(Path(f"report.{name}").read_text() for name in FILES)]
    assert not any("hunter2" in text for text in texts)
    grid = Path("report.html").read_text().split('class="matrix pairs"')[1].split("</table>")[0]
    assert (grid.count('class="pass"'), grid.count('class="fail"')) == (38, 2)
    (rerun,) = re.findall(r"  rerun: .*--plant --fused --zeros$", result.output, re.MULTILINE)
    assert snap(*shlex.split(rerun)[2:]).code == 1


def test_an_expected_failure_forgives_only_its_values_and_its_cause(golden, train, one_at_a_time):
    Path("snap.toml").write_text(f"""
        [[matrix]]
        goldens = "{golden}"
        command = {json.dumps(shlex.join(train("--plant")) + " {memory} {kernel}")}
        vary.memory = ["", "--recompute --accumulate"]
        vary.kernel = ["", "--fused --zeros"]
        [[xfail]]
        vary.memory = "--recompute  --accumulate"
        cause = "scale"
        reason = "known"
    """)
    result = snap("verify", "--json", "report.json")
    verdicts = {
        tuple(map(bool, run["options"]["vary"].values())): run["verdict"] for run in read_report()["runs"]
    }
    assert verdicts == {(0, 0): "pass", (1, 0): "xfail", (0, 1): "fail", (1, 1): "fail"}, result.output
    assert [found["needs"] for found in read_report()["findings"]] == [{"kernel": "--fused --zeros"}]


def test_a_rejection_is_listed_and_a_crash_in_training_could_not_run(golden, train):
    reports = gradsnap.verify(
        golden, command=train("{x}"), vary={"x": ["--unknown", "", "--crash"]}, every=True
    )
    verdicts = {report.options["vary"]["x"]: report.verdict for report in reports}
    assert verdicts == {"--unknown": "skip", "": "pass", "--crash": "error"} and not reports.findings
    assert reports.left_out == ["Rejected at start-up with the baseline", "Could not run with x=--crash"]
    with pytest.raises(gradsnap.CouldNotRun):
        reports.raise_for_failure()


def test_check_records_a_golden_for_each_value_of_the_reference(train, one_at_a_time):
    values = vary(width=[16, 8, "hunter2"], memory=["", "--recompute --accumulate"])
    options = ["--reference", shlex.join(train("--width")) + " {width}", "--steps", 1, "--calibrate", "fp32"]
    result = snap("check", *options, *values, *TO_FILES, "--", *train("--plant --width {width} {memory}"))
    verdicts = {(run["golden"], run["verdict"]) for run in read_report()["runs"]}
    assert verdicts == {
        *((golden, verdict) for golden in ("reference", "reference-width.2") for verdict in ("pass", "fail")),
        ("reference-width.3", "skip"),
    }, result.output
    (finding,) = read_report()["findings"]
    assert finding["rerun"].startswith("snap check --reference") and finding["rerun"].count("--width 16") == 2
    assert "--vary" not in finding["rerun"] and "hunter2" not in Path("report.json").read_text()


def test_after_ctrl_c_the_finished_runs_are_reported_and_nothing_is_left(golden, train):
    def hanging():
        return [each for each in psutil.Process(process.pid).children(True) if is_hanging(each)]

    def is_hanging(each):
        try:
            return "--hang" in each.cmdline()
        except psutil.Error:
            return False

    main = (
        "import signal; signal.signal(2, signal.default_int_handler); import gradsnap.cli.main as m; m.main()"
    )
    arguments = ["verify", golden, *vary(x=["", "--hang"]), *TO_FILES, "--", *train("{x}")]
    with subprocess.Popen([sys.executable, "-c", main, *arguments], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(hanging, 200)
            started = hanging()
        finally:
            process.send_signal(signal.SIGINT)
    report = read_report()
    assert process.returncode == report["exit_code"] == 130
    assert [run["verdict"] for run in report["runs"]] == ["pass"] and "Interrupted" in report["left_out"][0]
    assert 'errors="1"' in Path("report.junit").read_text()
    wait_until(lambda: not any(map(is_hanging, started)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vary hunter2 -- python {x}", "--vary number 1 is not NAME=VALUE"),
        ("--vary memory=hunter2 -- python {memroy}", "no {memory}. Did you mean 'memroy'?"),
        ('--vary "x=\'hunter2" -- python {x}', "Value 1 of 'x' cannot be split"),
        ("--vary x=1", "--vary is for a command"),
        ("--every -- python", "Give some, or drop it"),
        ("--vary x=1 --nproc 2 -- python {x}", "--nproc does not apply"),
    ],
)
def test_bad_input_is_refused_and_no_value_is_quoted(golden, arguments, message):
    result = snap("verify", golden, *shlex.split(arguments))
    result.refused(message)
    assert "hunter2" not in result.output


def test_if_every_run_is_rejected_nothing_could_run(golden, train, one_at_a_time):
    result = snap("verify", golden, *vary(x=["--no", "--never"]), "--", *train("{x}"))
    assert result.code == 3 and "unrecognized arguments: --no" in result.output, result.output


@pytest.mark.parametrize(
    ("code", "rejected"),
    [("raise ValueError", True), ("import gradsnap.errors as e; e.suggest(None, [])", False)],
)
def test_a_crash_in_gradsnaps_own_code_is_no_rejection(tmp_path, code, rejected):
    with launch(Command([sys.executable, "-c", code]), Plan(1), tmp_path, 200) as running:
        running.wait()
        assert is_rejection(running.problem, running.output) == rejected, running.output
