"""Commands with CUDA graphs, a Triton kernel and Transformer Engine's FP8, against default goldens."""

import sys

import pytest
from support import ROOT

import gradsnap

pytestmark = pytest.mark.gpu
SCRIPT = [sys.executable, ROOT / "tests" / "scripts" / "gpu_kernels.py"]


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return gradsnap.record(tmp_path_factory.mktemp("plain"), command=SCRIPT, calibrate="fp32")


@pytest.mark.parametrize(
    "word", ["graphed_model", "graphed_passes", "graphed_step", "compiled", "triton", "average_on_cpu"]
)
def test_it_passes_in_fp32_with_every_step_checked(golden, word):
    (report,) = gradsnap.verify(golden, command=[*SCRIPT, word], dtype="fp32", timeout=200)
    assert report.passed, str(report)
    last = ("step10/loss", "step10/grad", "step10/update/", "step9/average/")
    for start in last:
        assert {t.status for t in report.tensors if t.name.startswith(start)} == {"pass"}, start


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("graphed_model more_dropout", "dropout"),
        ("compiled more_dropout", "dropout"),
        ("graphed_step average_stops", "average"),
    ],
)
def test_a_graph_hides_no_bug_beside_it(golden, words, cause):
    (report,) = gradsnap.verify(golden, command=[*SCRIPT, *words.split()], timeout=200)
    assert [found.cause for found in report.diagnosis] == [cause], str(report)


def test_a_graph_whose_input_is_not_refilled_fails_at_its_second_replay(golden):
    (report,) = gradsnap.verify(golden, command=[*SCRIPT, "graphed_step", "stale_input"], timeout=200)
    assert (report.verdict, report.location.step, report.location.phase) == ("fail", 5, "data"), str(report)


@pytest.mark.gpu("transformer_engine")
def test_a_default_golden_serves_fp8_and_catches_frozen_scales(tmp_path):
    golden = gradsnap.record(tmp_path, command=[*SCRIPT, "te"], steps=5)
    (report,) = gradsnap.verify(golden, command=[*SCRIPT, "te", "fp8"], timeout=200)
    assert (report.verdict, report.dtype) == ("pass", "fp8"), str(report)
    (report,) = gradsnap.verify(golden, command=[*SCRIPT, "te", "fp8", "scales_frozen"], timeout=200)
    assert (report.verdict, [cause.cause for cause in report.diagnosis]) == ("fail", ["fp8_scaling"]), str(
        report
    )
