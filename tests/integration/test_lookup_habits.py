"""Sparse gradients, a validation with gradients on, and the state of a harness around the model."""

import functools

import pytest
from support import ROOT
from warm_launcher import serve

import gradsnap

SCRIPT = ROOT / "tests" / "scripts" / "lookup.py"


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    with serve() as on:

        @functools.cache
        def golden(words):
            command = on(1, SCRIPT, *words.split())
            return gradsnap.record(
                tmp_path_factory.mktemp("golden"), command=command, calibrate="fp32", steps=6
            )

        def verify(reference, candidate, ranks=1):
            (report,) = gradsnap.verify(golden(reference), command=on(ranks, SCRIPT, *candidate.split()))
            return report

        yield verify


@pytest.mark.parametrize(
    ("reference", "candidate", "ranks"),
    [
        ("", "sparse keeps_gradients", 2),
        ("sparse adagrad validates", "adagrad", 1),
        ("", "validates", 1),
        ("", "harness average", 1),
        ("harness average", "", 1),
        ("harness average", "harness average other_seed", 1),
    ],
)
def test_a_habit_that_trains_alike_passes(check, reference, candidate, ranks):
    report = check(reference, candidate, ranks)
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("reference", "candidate", "first"),
    [
        ("", "sparse off_at_5", "step5/grad/table.weight"),
        ("", "validates stays_in_eval", "setting/dropout"),
        ("harness average", "harness average hasty_center", "new_buffer/center"),
        ("harness average", "harness average wide_queue", "buffer/queue"),
        ("harness average", "harness average hasty_average", "step2/average/inner.table.weight"),
    ],
)
def test_a_bug_beside_it_fails(check, reference, candidate, first):
    report = check(reference, candidate)
    assert [tensor.name for tensor in report.tensors if tensor.status == "fail"][:1] == [first], str(report)


def test_a_validation_with_gradients_on_counts_as_reached(check):
    reference = "sparse adagrad validates"
    assert "a validation pass" not in str(check(reference, reference))
    assert "a validation pass" in str(check("", ""))
