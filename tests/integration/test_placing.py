"""Names, shards and teachers are found with no mapping, and a wrong guess is never a verdict."""

from pathlib import Path

import pytest
from support import ROOT
from warm_launcher import TORCH, serve

import gradsnap

SCRIPTS = ROOT / "tests" / "scripts"


@pytest.fixture(scope="module")
def on():
    with serve([*TORCH, "torch.distributed.pipelining"]) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def against(on, tmp_path_factory):
    """From a script and its reference's words, to a function that verifies other words."""
    goldens = {}

    def verify(script, reference, ranks, words, **options):
        if (script, reference) not in goldens:
            command = on(1, SCRIPTS / script, *reference.split())
            folder = tmp_path_factory.mktemp("golden")
            goldens[script, reference] = gradsnap.record(folder, command=command, calibrate="fp32", steps=2)
        command = on(ranks, SCRIPTS / script, *reference.split()[:1], *words.split())
        return gradsnap.verify(goldens[script, reference], command=command, timeout=200, **options)[0]

    return verify


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("reference", "ranks", "words"),
    [
        ("pairs", 2, "stages=2 parts=2"),
        ("pairs", 2, "stages=2 parts=2 from_0 seed=1"),
        ("pairs", 3, "stages=3 from_0"),
        ("pairs", 4, "tensor=2 own_draws padded"),
        ("pairs", 4, "tensor=2 stages=2 from_0 own_draws"),
        ("halves", 2, "tensor=2"),
    ],
)
def test_a_layout_by_hand_passes(against, reference, ranks, words):
    report = against("split_by_hand.py", reference, ranks, words)
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("ranks", "words"),
    [(2, "tensor=2 unsummed"), (2, "tensor=2 own_draws unsummed"), (2, "layers=2")],
    ids=["values_prove_the_shards", "the_loss_bears_them_out", "replicas_are_no_stages"],
)
def test_a_bug_still_fails(against, ranks, words):
    report = against("split_by_hand.py", "pairs", ranks, words)
    assert report.verdict == "fail", str(report)


def test_a_pipeline_can_be_the_reference(on):
    script = SCRIPTS / "split_by_hand.py"
    golden = gradsnap.record("golden", command=on(3, script, "stages=3"), calibrate="fp32", steps=1)
    (report,) = gradsnap.verify(golden, command=on(1, script, "seed=1"))
    assert report.passed and "came from other draws" in str(report), str(report)


def paste(report):
    text = str(report)
    Path("mapping.py").write_text(text[text.index("\nimport gradsnap\n") :])
    return "mapping.py:mapping"


def test_a_wrong_guess_could_not_run_and_its_draft_can_be_mended(against):
    layout = ("split_by_hand.py", "halves", 2, "tensor=2 own_draws")
    report = against(*layout)
    assert report.verdict == "error" and "had to guess" in report.reason, str(report)
    mapping = paste(report)
    with open("mapping.py", "a") as file:
        file.write("\norder = torch.arange(48).view(2, 2, 12).transpose(0, 1).flatten()")
        file.write("\nmapping.permute('*.gate_up.*', order=order)")
    assert against(*layout, mapping=mapping).passed


def test_a_wider_layer_is_no_padding_and_all_that_differs_is_listed(against):
    report = against("split_by_hand.py", "pairs", 1, "width=32")
    assert report.verdict == "error" and report.reason.count("\n# 'layers.") == 12, str(report)


@pytest.mark.parametrize("words", ["other_seed", "other_seed ema teacher_inside", "idle meta masters"])
def test_teachers_are_replaced_wherever_they_are_kept(against, words):
    report = against("distilling.py", "plain idle ema", 1, words)
    assert report.passed and "grad/0.weight" in [tensor.name for tensor in report.tensors], str(report)
    assert "no rank holds" not in str(report)


@pytest.mark.parametrize(("words", "phrase"), [("wide", "spread"), ("own_target", "it is a copy of")])
def test_a_teacher_is_judged_before_it_is_replaced(against, words, phrase):
    report = against("distilling.py", "plain idle ema", 1, words)
    assert report.verdict == "fail" and phrase in report.diagnosis[0].evidence, str(report)
