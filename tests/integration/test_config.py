"""snap.toml, through the real command."""

import shlex
import shutil
from pathlib import Path

import pytest
from support import ESM, LLAMA, ROOT, read_runs, snap

from gradsnap.api.config import read_config
from gradsnap.api.expectations import ExpectedFailure, apply_expectations
from gradsnap.diagnosis.cause import Cause
from gradsnap.judge.results import Check, TensorResult
from gradsnap.judge.rules import Rule
from gradsnap.reports.report import Report

GOLDENS = '[goldens]\nllama = "goldens/llama"\n'
BUG = """
def drift(model, context):
    model.model.norm.weight.register_hook(lambda gradient: gradient * 1.001)
    return model
"""
DRIFT = GOLDENS + '[[matrix]]\nbackend = "bug.py:drift"\ndevice = "cpu"\n'


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(LLAMA, tmp_path / "goldens" / "llama")
    shutil.copytree(ESM, tmp_path / "goldens" / "esm")
    (tmp_path / "bug.py").write_text(BUG)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def verify(config, *arguments):
    Path("snap.toml").write_text(config, encoding="utf-8")
    return snap("verify", *arguments, "--json", "report.json")


def runs(*fields):
    return [tuple(run[name] for name in fields) for run in read_runs("report.json")]


def test_a_bare_verify_runs_every_matrix_and_leaves_no_golden_out(project):
    config = f"""{GOLDENS}esm = "goldens/esm"
        [[matrix]]
        goldens = "llama"
        backend = ["eager", "sdpa"]
        [[matrix]]
        goldens = ["goldens/llama"]
        strategy = "ddp"
        nproc = 2
        device = "cpu"
        strict = true
    """
    assert verify(config).code == 0
    assert runs("golden", "strategy", "nproc", "backend") == [
        ("goldens/llama", "single", 1, "eager"),
        ("goldens/llama", "single", 1, "sdpa"),
        ("goldens/llama", "ddp", 2, "sdpa"),
        ("goldens/esm", "single", 1, "sdpa"),
    ]
    assert ["--strict" in rerun for (rerun,) in runs("rerun")] == [False, False, True, False]


def test_the_command_line_replaces_an_axis_and_the_rule(project):
    config = GOLDENS + '[[matrix]]\nbackend = "flex"\nexact = true\n[[matrix]]\nbackend = "sdpa"\n'
    assert verify(config, "--backend", "eager", "--rtol", "1e-3", "--atol", "1e-4").code == 0
    assert runs("backend", "rule") == [("eager", "elementwise")]


def test_a_named_golden_ignores_the_matrices(project):
    (project / "llama").mkdir()  # such as the model's source code
    assert verify(DRIFT, "llama").code == 0
    assert runs("golden", "backend") == [("goldens/llama", "sdpa")]


def test_an_expected_failure_passes_and_its_rerun_works_from_another_folder(project, monkeypatch):
    xfail = (
        '[[xfail]]\ngolden = "llama"\nbackend = "bug.py:drift"\npackage = "torch>=2"\nreason = "known drift"'
    )
    (project / "snap.toml").write_text(DRIFT + xfail)
    monkeypatch.chdir(project / "goldens")
    result = snap("verify", "--config", "../snap.toml", "--json", "report.json")
    assert result.code == 0 and "XFAIL" in result.output and "known drift" in result.output
    [(rerun,)] = runs("rerun")
    again = snap(*shlex.split(rerun)[1:])
    assert again.code == 0 and "1 failed as expected" in again.output


def test_an_expected_failure_that_passes_fails(project):
    result = verify(GOLDENS + '[[xfail]]\nbackend = "sdpa"\nreason = "old bug"')
    assert result.code == 1
    assert "expected to fail (old bug), but it passes" in result.output and "remove its" in result.output


def test_a_failure_is_not_forgiven_where_a_condition_does_not_hold(project):
    conditions = [
        'package = "torch<1"', 'package = ["torch", "not-installed"]', 'gpu_architecture = "*"',
        'golden = "goldens/esm"', 'dtype = "bf16"', 'device = "cuda"', "compile = true", "accumulate = 2",
    ]  # fmt: skip
    entries = [f'[[xfail]]\nbackend = "bug.py:drift"\nreason = "r"\n{line}\n' for line in conditions]
    assert verify(DRIFT + "".join(entries)).code == 1
    assert runs("verdict", "reason") == [("fail", None)]


@pytest.mark.parametrize(
    ("verdict", "architecture", "expected"),
    [("fail", "sm_90", "xfail"), ("fail", "sm_100", "fail"), ("error", "sm_90", "error")],
)
def test_an_architecture_forgives_only_a_difference_on_it(verdict, architecture, expected):
    report = Report("run", "golden", verdict, environment={"gpu_architecture": architecture})
    report = apply_expectations(report, [ExpectedFailure("reason", gpu_architecture="sm_9*")])
    assert report.verdict == expected


@pytest.mark.parametrize(
    ("tensor", "golden", "code", "shown"),
    [
        ("grad/*.norm.weight", "llama", 0, "override: limits of grad/*.norm.weight × 10000: fused norm\n"),
        ("model.norm.weight", "llama", 1, "fused norm (matches no tensor)"),
        ("grad/*.norm.weight", "goldens/esm", 1, "1 differ"),
    ],
)
def test_a_tolerance_widens_only_what_it_names(project, tensor, golden, code, shown):
    entry = f'[[tolerance]]\ntensor = "{tensor}"\nfactor = 1e4\nreason = "fused norm"\ngolden = "{golden}"'
    result = verify(DRIFT + entry)
    assert result.code == code and shown in result.output, result.output


def test_a_tolerance_that_would_pass_anything_is_not_a_pass(project):
    result = verify(GOLDENS + '[[tolerance]]\ntensor = "*"\nfactor = 1e12\nreason = "quiet"')
    assert result.code == 3 and "nothing was checked" in result.output


TOLERANCE = '[[tolerance]]\ntensor = "loss"\nreason = "r"\n'
XFAIL = '[[xfail]]\nreason = "r"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[golden]", "unknown key 'golden'. Did you mean 'goldens'?"),
        ("[[matrix]]\n[[matrix]]\ndtypes = 'bf16'", "number 2: unknown key 'dtypes'. Did you mean 'dtype'?"),
        ("[matrix]", "double brackets"),
        ("[[matrix]]\nstrategy = 'fspd2'", "Did you mean 'fsdp2'?"),
        ("[[matrix]]\ngoldens = 'lama'", "'lama' is not in [goldens], nor a folder. Did you mean 'llama'?"),
        ("[[matrix]]\nnproc = 0", "whole numbers of 1 or more"),
        ("[[matrix]]\nnproc = true", "whole numbers of 1 or more"),
        ("[[matrix]]\ndtype = []", "'dtype' is empty"),
        ("[[matrix]]\nstrict = 'false'", "'strict' must be true or false"),
        ("[[matrix]]\npack_tokens = '64'", "'pack_tokens' must be a whole number"),
        ("[[matrix]]\nexact = true\nrtol = 0.1", "cannot go with --rtol"),
        ("[[matrix]]\natol = nan", "finite"),
        ("[[matrix]]\ntrust_remote_code = true", "Give --trust-remote-code on the command line"),
        ("[[xfail]]\nbackend = 'flex'", "the key 'reason' is missing"),
        (XFAIL, "would forgive every run"),
        (XFAIL + "golden = []", "'golden' is empty"),
        (XFAIL + "golden = 'lama'", "Did you mean 'llama'?"),
        (XFAIL + "pakage = 'torch'", "Did you mean 'package'?"),
        (XFAIL + "package = 'torch 2.1'", "such as 'torch<2.14'"),
        (XFAIL + "package = 'torch; os_name == \"nt\"'", "such as 'torch<2.14'"),
        (XFAIL + "gpu_architecture = 'H100'", "such as 'sm_90'"),
        (XFAIL + "cause = 'scale'", "it would forgive every run"),
        (XFAIL + "vary = 'memory'", "must map each name to its values"),
        ("[[matrix]]\nvary.memory = []", "values of 'memory' must be text or numbers"),
        ("[[matrix]]\nreference = 'python {x}'\nvary.x = [1, 2]", "that cannot vary"),
        (TOLERANCE, "the key 'factor' is missing"),
        (TOLERANCE + "factor = inf", "finite and above 0"),
        (TOLERANCE + "factor = 0", "finite and above 0"),
        (TOLERANCE + "atol = 0.1", "unknown key 'atol'"),
        ("[[tolerance]]\ntensor = 'loss'\nfactor = 2\nreason = ' '", "'reason' is empty"),
        ("[[matrix]]\ndtype = bf16", "line 4"),
        ("deep = " + "[" * 5000, "not TOML"),
        ("a." * 200_000 + "a = 1", "limit of 32 parts"),
        ("x = {" + '"a\\"" . ' * 50_000 + "a = 1}", "limit of 32 parts"),
        ("#" * 2**20, "limit of 1 MiB"),
    ],
    ids=lambda value: value[:40],
)  # fmt: skip
def test_a_bad_config_is_refused(tmp_path, text, message):
    path = tmp_path / "snap.toml"
    path.write_text(GOLDENS + text)
    snap("verify", "--config", path).refused(path, message)


def test_with_nothing_to_run_there_is_no_pass(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snap("verify").refused("there is no snap.toml here")
    snap("verify", "--config", "other.toml").refused("Cannot read other.toml")
    verify("").refused("has no [goldens] or [[matrix]]")
    verify("[[matrix]]").refused("it has no goldens")
    verify(GOLDENS).refused("no golden folder at goldens/llama")
    verify("version = 2\nnew_key = 1").refused("version 2", "Upgrade gradsnap")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    path, text = tmp_path / "snap.toml", DRIFT + "[[xfail]]\ndtype = 'bf16'\nreason = 'café'"
    path.write_text(text, encoding="utf-8")
    clean = read_config(path).matrices((), {}, Rule())
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert read_config(path).matrices((), {}, Rule()) == clean


def test_paths_start_from_the_file_and_uris_stay_whole(tmp_path):
    path = tmp_path / "snap.toml"
    path.write_text(
        '[goldens]\nhub = "hf://org/repo@main/a"\n'
        '[[matrix]]\nstrategy = "ddp, my.py:wrap+tp:2"\nlayout = "pkg.module:pack"\ncase = "a+b.py:case"'
    )
    [matrix] = read_config(path).matrices((), {}, Rule())
    assert matrix.golden == "hf://org/repo@main/a"
    assert matrix.options == {
        "strategy": ["ddp", f"{tmp_path}/my.py:wrap+tp:2"],
        "layout": ["pkg.module:pack"],
        "case": f"{tmp_path}/a+b.py:case",
    }


def test_the_example_in_the_docs_is_valid(tmp_path):
    example = (ROOT / "docs" / "ci.md").read_text().split("```toml\n")[1].split("```")[0]
    (tmp_path / "snap.toml").write_text(example)
    matrices = read_config(tmp_path / "snap.toml").matrices((), {}, Rule())
    assert [(len(m.rule.overrides), len(m.expected_failures)) for m in matrices] == [(0, 1), (1, 0)]


def test_vary_on_the_command_line_replaces_only_its_names(tmp_path):
    example = (ROOT / "docs" / "hunting.md").read_text().split("```toml\n")[1].split("```")[0]
    (tmp_path / "snap.toml").write_text(example)
    project = read_config(tmp_path / "snap.toml")
    [matrix] = project.matrices((), {"vary": {"kernel": ["--other"]}}, Rule())
    assert matrix.options["vary"] == {"memory": ["", "--recompute"], "kernel": ["--other"]}
    [matrix] = project.matrices((), {"command": ["python", "train.py"]}, Rule())
    assert "vary" not in matrix.options


@pytest.mark.parametrize(
    ("causes", "failing", "verdict"),
    [
        (["scale"], ["grad/w"], "xfail"),
        (["scale", "buffers"], ["grad/w"], "fail"),
        (["scale"], ["grad/w", "update/w"], "fail"),
        ([], [], "fail"),
    ],
)
def test_an_expected_cause_forgives_no_other(causes, failing, verdict):
    report = Report("run", "golden", "fail", options={"command": "python train.py"}, sketched=1)
    report.diagnosis = [Cause(cause, "") for cause in causes]
    report.tensors = [TensorResult(name, "fail", [Check("norm", 2, 1)]) for name in failing]
    assert apply_expectations(report, [ExpectedFailure("known", causes=["scale"])]).verdict == verdict
