"""What gradsnap replaces or turns off in a command is judged first, and so is what three steps cannot show."""

import sys
from pathlib import Path

import pytest
from bench_hidden_bugs import BUGS, SCRIPT
from support import snap
from warm_launcher import serve

import gradsnap
from gradsnap.observe.plan import Plan
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.supervisor import launch


@pytest.fixture(scope="module")
def train():
    with serve() as on:
        yield lambda words="", ranks=1: on(ranks, SCRIPT, *words.split())


@pytest.fixture(scope="module")
def golden(train, tmp_path_factory):
    return gradsnap.record(tmp_path_factory.mktemp("golden"), command=train(), calibrate="fp32")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verify(golden, command, **options):
    (report,) = gradsnap.verify(golden, command=command, timeout=200, **options)
    return report


@pytest.mark.parametrize(
    ("words", "ranks"), [("other_seed fused in_groups", 1), ("fused_dropout", 2), ("other_seed compiled", 1)]
)
def test_another_draw_of_the_same_start_passes(golden, train, words, ranks):
    report = verify(golden, train(words, ranks))
    drawn = "2 starting weights and 1 starting buffer" if "other_seed" in words else "2 starting weights"
    assert report.passed and f"{drawn} came from other draws" in str(report), str(report)


def test_ranks_may_have_moved_a_random_buffer_with_their_own_samples(train, tmp_path):
    words = "observed called_early"
    golden = gradsnap.record(tmp_path / "golden", command=train(words), calibrate="fp32", steps=2)
    report = verify(golden, train(words, 2))
    assert report.passed and "1 starting buffer came from other draws" in str(report), str(report)


def test_a_compiler_hides_no_dropout_rate(golden, train, tmp_path):
    compiled = gradsnap.record(tmp_path / "golden", command=train("compiled"), calibrate="fp32", steps=2)
    for words in ("", "compiled dynamic"):
        report = verify(compiled, train(words))
        assert report.passed, str(report)
    for reference, words in [(compiled, ""), (compiled, "compiled"), (golden, "compiled dynamic")]:
        report = verify(reference, train(f"call_rate {words}"))
        assert [found.cause for found in report.diagnosis] == ["dropout"], str(report)


@pytest.mark.parametrize("bug", [bug for bug in BUGS if not bug.reference], ids=lambda bug: bug.word)
def test_a_bug_that_no_gradient_or_update_shows_fails(golden, train, bug):
    report = verify(golden, train(bug.word, bug.ranks))
    assert (report.verdict, [found.cause for found in report.diagnosis]) == ("fail", [bug.cause]), str(report)
    assert bug.phrase in report.diagnosis[0].evidence, str(report)


@pytest.fixture(scope="module")
def lifted(train, tmp_path_factory):
    return gradsnap.record(tmp_path_factory.mktemp("lifted"), command=train("fast acting ema bf16"))


def test_a_low_precision_command_runs_as_it_is_and_in_fp32(lifted, train):
    low, tight = gradsnap.verify(lifted, command=train("fast acting ema bf16 recompute", 2))
    assert (low.verdict, low.dtype, tight.verdict, tight.dtype) == ("pass", "bf16", "pass", "fp32"), (
        low,
        tight,
    )
    assert tight.detectable_scale_error < 1e-5 < low.detectable_scale_error and "branches" not in str(tight)


def test_a_command_that_cannot_be_lifted_is_judged_as_it_is(lifted, train):
    report = verify(lifted, train("fast acting bf16 only_bf16"))
    assert report.passed and "Lifted to fp32, which some kernels lack" in " ".join(report.unexercised), str(
        report
    )


def test_master_weights_must_reach_the_model(lifted, train):
    assert verify(lifted, train("fast acting masters"), dtype="bf16-mixed").passed
    report = verify(lifted, train("fast acting masters never_copied"), dtype="bf16-mixed")
    assert (report.verdict, report.diagnosis[0].cause) == ("fail", "stale_state"), str(report)


def test_stale_weights_are_the_cause_of_the_gradients_that_later_drift(train, tmp_path):
    golden = gradsnap.record(tmp_path / "golden", command=train("fast"))  # unclamped, so the drift shows
    report = verify(golden, train("fast masters never_copied"), dtype="bf16-mixed")
    assert any("/grad/" in tensor.name for tensor in report.tensors if tensor.status == "fail"), str(report)
    assert [found.cause for found in report.diagnosis] == ["stale_state"], str(report)
    assert (report.location.step, report.location.phase, report.location.module) == (2, "update", None)


def test_a_moving_average_is_compared_or_listed(lifted, train):
    report = verify(lifted, train("fast acting ema other_seed"))
    assert report.passed and {t.status for t in report.tensors if "average/" in t.name} == {"pass"}, str(
        report
    )
    report = verify(lifted, train("fast acting ema other_decay"))
    assert (report.verdict, report.diagnosis[0].cause) == ("fail", "average"), str(report)
    report = verify(lifted, train("fast acting"))
    assert report.passed and "moving average" in " ".join(report.unexercised), str(report)


def test_a_pass_lists_what_comes_later_and_a_clamp_that_never_acted(golden, train):
    listed = " ".join(verify(golden, train()).unexercised)
    assert "what comes after step 10" in listed and "clamp 1" in listed and "initialisation" not in listed


def test_a_doubled_loss_is_not_excused_where_clipping_hides_the_scale(train):
    recorded = snap("record", "--out", "golden", "--steps", 1, "--", *train("bf16 only_bf16 by_hand"))
    assert "this golden is loose" in recorded.output, recorded.output
    assert snap("verify", "golden", "--dtype", "fp32", "--", *train("by_hand")).code == 3
    assert verify("golden", train("bf16 only_bf16 by_hand")).passed
    assert verify("golden", train("bf16 only_bf16 by_hand doubled")).verdict == "fail"


def test_a_restarted_rank_is_no_pass(golden):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    report = verify(golden, [*torchrun, "--max-restarts", "1", SCRIPT, "crash_once"])
    assert report.verdict == "error" and "began to train twice" in report.reason, str(report)


COMPILES = """
import torch
graphs = []
for number in range(12):
    exec(f"class Layer(torch.nn.Module):\\n def forward(self, x): return x + {number}")
    torch.compile(Layer(), backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
print("compiled", len(graphs))
"""


def test_a_watched_script_compiles_what_it_would_alone(tmp_path):
    Path("many.py").write_text(COMPILES)
    with launch(Command([sys.executable, "many.py"]), Plan(1), tmp_path, 200) as running:
        running.wait()
        assert "compiled 12" in running.output, running.output
