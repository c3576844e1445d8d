"""A failing command's report says where its bug is, under another layout than the golden's."""

import dataclasses
import json
from pathlib import Path

import pytest
from support import ROOT
from warm_launcher import serve

import gradsnap
from gradsnap.golden.redaction import harmless_setting, redact_source
from gradsnap.reports import github, html_report, json_report, junit_report, markdown_report
from gradsnap.sources.command import locating

SCRIPT = ROOT / "tests" / "scripts" / "located.py"


@pytest.fixture(scope="module")
def train():
    with serve() as on:
        yield lambda words="", ranks=1: on(ranks, SCRIPT, *words.split())


@pytest.fixture(scope="module")
def golden(train, tmp_path_factory):
    return gradsnap.record(tmp_path_factory.mktemp("golden"), command=train(), steps=2, calibrate="fp32")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def verify(golden, train):
    return lambda words, ranks=1: gradsnap.verify(golden, command=train(words, ranks), timeout=200)[0]


def line_of(bug):
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    return next(number for number, line in lines if bug in line.partition("  # ")[2].split())


@pytest.mark.parametrize(
    ("words", "ranks", "step", "phase", "module", "operator", "cause"),
    [
        ("heads_mixed tp", 2, 1, "forward", "blocks.0.attention", "aten.flip", "forward"),
        ("fused_wrong accumulate", 1, 1, "forward", "blocks.0.attention", None, "forward"),
        ("halved accumulate recompute", 1, 1, "backward", "blocks.0.attention", "Halved.apply", "backward"),
        ("halved_weight accumulate", 1, 1, "backward", "blocks.1", "Halved.apply", "backward"),
        ("cut by_hand accumulate", 1, 1, "backward", "blocks.1", "aten.detach", "backward"),
        ("smoothed accumulate", 1, 1, "loss", None, "cross_entropy", "loss"),
        ("stale accumulate", 1, 2, "forward", None, None, "stale_state"),
    ],
)
def test_a_bug_is_found_on_its_line(verify, words, ranks, step, phase, module, operator, cause):
    report = verify(words, ranks)
    found = dataclasses.asdict(report.location) | {"rank": None}
    place = {"file": str(SCRIPT), "line": line_of(words.split()[0]), "rank": None}
    assert found == {"step": step, "phase": phase, "module": module, "operator": operator, **place}, str(
        report
    )
    assert (report.first_module, report.diagnosis[-1].cause) == (module, cause), str(report)


def test_every_format_gives_the_place_and_no_secret(verify, golden, monkeypatch):
    report = verify("scaled", 2)
    where = f"step 1, forward, blocks.1.attention (Attention), aten.mul at {SCRIPT}:{line_of('scaled')}"
    first, second, third, *_ = str(report).splitlines()
    assert first.startswith("FAIL ") and "tensors differ" in first and SCRIPT.name not in first
    assert (second, third.strip()) == (f"  where: {where}", 'q = q * (1.05 if "***" else 0)')
    assert report.differences == [] and "its output is 1.05 ×" in report.diagnosis[0].evidence
    for kind in (html_report, junit_report, markdown_report):
        assert where in kind.render([report]) and "hunter2" not in kind.render([report])
    (run,) = json.loads(json_report.render([report]))["runs"]
    assert run["location"]["line"] == line_of("scaled") and "hunter2" not in str(run)
    errors = {module["name"]: module["forward"] for module in run["modules"]}
    assert errors["blocks.0"] < 1 and errors["blocks.1.attention.q"] < 1 < errors["blocks.1.attention"]
    assert html_report.render([report]).count('<details open="">') == 3
    monkeypatch.setenv("GITHUB_WORKSPACE", str(ROOT))
    assert github.annotations([report])[0].startswith(
        f"::error file=tests/scripts/located.py,line={line_of('scaled')},"
    )
    monkeypatch.setenv("GITHUB_WORKSPACE", str(Path.cwd()))
    assert github.annotations([report])[0].startswith("::error title=")
    stored = b"".join(file.read_bytes() for file in Path(golden).iterdir())
    assert b"hunter2" not in stored and b"api_key" not in stored and b"unflatten" not in stored


def test_settings_that_differ_are_shown_and_the_layouts_are_not(verify):
    report = verify("attribute", 2)
    assert report.differences == [
        "config.rope_theta 10000 -> 9000",
        "blocks.1.attention.scale 0.35 -> 0.4, and in 1 more module",
    ]
    assert (report.first_module, report.location.line) == ("blocks.1.attention", line_of("attribute"))


def test_right_activations_settle_that_gradients_were_summed_wrongly(verify):
    report = verify("lost accumulate by_hand")
    assert ([found.cause for found in report.diagnosis], report.location.phase) == (
        ["accumulation"],
        "reduction",
    )
    assert report.location.module is report.location.line is None


def test_a_failure_that_needs_the_compiler_is_blamed_on_it(verify):
    report = verify("miscompiled")
    assert (report.verdict, report.diagnosis[0].cause, report.first_module) == ("fail", "compiler", None), (
        str(report)
    )


def test_a_pass_is_neither_traced_nor_launched_again(golden, train, monkeypatch):
    plans, launch = [], locating.launch
    monkeypatch.setattr(locating, "launch", lambda *given: plans.append(given[1]) or launch(*given))
    assert gradsnap.verify(golden, command=train("by_hand accumulate"))[0].passed and not plans
    assert gradsnap.verify(golden, command=train("scaled"))[0].verdict == "fail"
    assert [(plan.steps, plan.traces) for plan in plans] == [(1, True)]


def test_a_reference_that_is_not_repeatable_names_its_first_operator(train):
    place = f"aten.mul in blocks.0.attention, at .*located.py:{line_of('noisy')}"
    with pytest.raises(gradsnap.InputError, match=f"not repeatable.*The first operator to differ is {place}"):
        gradsnap.record("noisy", command=train("noisy"), steps=1, calibrate="fp32")


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ('y = f(x, "sum", key="hunter2")  # and hunter2', 'y = f(x, "sum", key=***)'),
        ("y = f(x, 'it\\'s # hunter2', 1e-5, 10000.0)", "y = f(x, '***', 1e-5, 10000.0)"),
        ('y = f(x, 123456789012, 0xDEADBEEF, """hunter2', 'y = f(x, ***, ***, """***"""'),
    ],
)
def test_a_source_line_keeps_only_its_code(line, shown):
    assert redact_source(line).replace('"***")', "***)") == shown


def test_only_plain_settings_are_kept():
    settings = {
        "eps": 1e-5,
        "act": "gelu",
        "name": "hunter2",
        "pin": 1234,
        "number": 4111111111111111,
        "on": True,
    }
    kept = {name: text for name, value in settings.items() if (text := harmless_setting(name, value))}
    assert kept == {"eps": "1e-05", "act": "gelu", "on": "True"}
