"""Commands that call their model under torch.func, or differentiate it twice."""

import pytest
from support import ROOT
from warm_launcher import serve

import gradsnap

SCRIPT = ROOT / "tests" / "scripts" / "derivatives.py"


@pytest.fixture(scope="module")
def on():
    with serve() as launcher:
        yield launcher


@pytest.mark.parametrize(
    ("kind", "ranks", "cause"),
    [
        ("jvp", 2, "unknown"),
        ("per_sample", 2, "scale"),
        ("second_order", 1, "forward"),
        ("penalty", 2, "unknown"),
    ],
)
def test_a_correct_run_passes_and_a_wrong_weight_gets_no_wrong_cause(on, tmp_path, kind, ranks, cause):
    golden = gradsnap.record(tmp_path / "golden", command=on(1, SCRIPT, kind), calibrate="bf16", steps=2)
    (correct,) = gradsnap.verify(golden, command=on(ranks, SCRIPT, kind))
    assert correct.passed, str(correct)
    (wrong,) = gradsnap.verify(golden, command=on(ranks, SCRIPT, kind, "bug"))
    assert (wrong.verdict, [found.cause for found in wrong.diagnosis]) == ("fail", [cause]), str(wrong)
