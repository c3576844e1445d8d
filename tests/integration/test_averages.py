"""A moving average of the weights is compared wherever a script keeps it."""

import pytest
from support import ROOT
from warm_launcher import serve

import gradsnap

SCRIPT = ROOT / "tests" / "scripts" / "averaging.py"


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    with serve() as on:
        golden = gradsnap.record(tmp_path_factory.mktemp("golden"), command=on(1, SCRIPT), calibrate="fp32")
        yield lambda ranks, words: gradsnap.verify(golden, command=on(ranks, SCRIPT, *words.split()))[0]


def averages(report, status):
    found = (tensor for tensor in report.tensors if tensor.status == status)
    return {tensor.name.partition("average/")[2] for tensor in found} - {""}


@pytest.mark.parametrize(("ranks", "words"), [(1, "in_a_list"), (2, "first_rank"), (2, "sharded")])
def test_every_trained_weights_average_is_compared(verify, ranks, words):
    report = verify(ranks, words)
    assert report.passed and not averages(report, "not_given"), str(report)
    assert averages(report, "pass") == {f"{n}.{kind}" for n in "0135" for kind in ("weight", "bias")}


@pytest.mark.parametrize(("ranks", "words", "step"), [(1, "stops", 7), (2, "sharded first_rank", 2)])
def test_an_average_that_is_left_behind_fails(verify, ranks, words, step):
    report = verify(ranks, words)
    assert (report.verdict, report.diagnosis[0].cause, report.first_step) == ("fail", "average", step), str(
        report
    )


def test_weights_that_start_alike_are_told_apart(verify):
    assert averages(verify(1, "no_norm"), "fail") == {"3.weight"}


@pytest.mark.parametrize("words", ["moves", "in_a_list moves"])
def test_an_average_that_moves_to_other_memory_is_listed(verify, words):
    report = verify(1, words)
    assert report.passed and "moving average" in " ".join(report.unexercised), str(report)


def test_a_buffer_that_each_rank_updates_from_its_own_rows_fails(verify):
    report = verify(2, "own_rows")
    assert report.verdict == "fail" and "centre" in report.diagnosis[0].evidence, str(report)


def test_an_average_that_is_made_after_the_first_update_is_compared(tmp_path):
    with serve() as on:
        golden = gradsnap.record(tmp_path, command=on(1, SCRIPT, "late"), calibrate="fp32")
        (report,) = gradsnap.verify(golden, command=on(2, SCRIPT, "late"))
        assert report.passed and len(averages(report, "pass")) == 8, str(report)
        (report,) = gradsnap.verify(golden, command=on(1, SCRIPT, "late", "no_norm"))
        assert averages(report, "fail") == {"3.weight"}, str(report)


def test_a_teachers_wrong_average_is_the_cause_of_the_wrong_loss(tmp_path):
    with serve() as on:
        golden = gradsnap.record(tmp_path, command=on(1, SCRIPT, "teaches"), calibrate="fp32", steps=3)
        (report,) = gradsnap.verify(golden, command=on(1, SCRIPT, "teaches", "no_norm"))
    assert {tensor.name: tensor.status for tensor in report.tensors}["step2/loss"] == "fail"
    assert [found.cause for found in report.diagnosis] == ["average"], str(report)


def test_an_average_is_not_called_missing_for_a_weight_that_gets_no_gradient(tmp_path):
    with serve() as on:
        golden = gradsnap.record(
            tmp_path, command=on(1, SCRIPT, "cancels", "in_a_list"), calibrate="fp32", steps=3
        )
        (report,) = gradsnap.verify(golden, command=on(1, SCRIPT, "cancels", "in_a_list"))
    assert report.passed and averages(report, "not_given") == {"0.bias"}, str(report)
    assert "moving average" not in " ".join(report.unexercised), str(report)
