"""Steps as real trainers make them, and runs of more steps than a golden stores whole."""

import functools
import json
import socket
from pathlib import Path

import pytest
from support import ROOT, snap
from warm_launcher import serve

import gradsnap
from gradsnap.api.recording import record_golden
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.command import recording

SCRIPT = ROOT / "tests" / "scripts" / "habits.py"


@pytest.fixture(scope="module")
def train():
    with serve() as on:
        yield lambda words="", ranks=1: on(ranks, SCRIPT, *words.split())


@pytest.fixture(scope="module")
def golden(train, tmp_path_factory):
    @functools.cache
    def record(words="", steps=None):
        return gradsnap.record(
            tmp_path_factory.mktemp("golden"), command=train(words), calibrate="fp32", steps=steps
        )

    return record


def verify(golden, command, **options):
    (report,) = gradsnap.verify(golden, command=command, timeout=200, dtype="fp32", **options)
    return report


def failing(report):
    return [tensor.name for tensor in report.tensors if tensor.status == "fail"]


@pytest.mark.parametrize(
    ("words", "ranks"),
    [
        ("thread bf16 meta dry_run bias halves", 1),
        ("by_hand halves", 1),
        ("traced gc_frozen profiled", 1),
        ("", 2),
        ("sums", 2),
        ("replaced_shards", 2),
    ],
    ids=["habits", "by_hand", "tools", "optimizer_averages", "optimizer_sums", "replaced_shards"],
)
def test_a_habit_that_trains_alike_passes(golden, train, words, ranks):
    report = verify(golden(), train(words, ranks))
    assert report.passed, str(report)
    assert {t.status for t in report.tensors if t.name.startswith(("step10/grad/", "step10/update/"))} == {
        "pass"
    }


@pytest.mark.parametrize(
    ("words", "ranks", "first"),
    [
        ("by_hand faster", 1, "update/"),
        ("keeps_its_own", 2, "update/up.weight"),
        ("off_at_9", 1, "step9/loss"),
        ("decay_at_6", 1, "step7/"),
    ],
)
def test_a_bug_fails_where_it_begins(golden, train, words, ranks, first):
    report = verify(golden(), train(words, ranks))
    assert failing(report)[0].startswith(first), str(report)


def test_zeroing_before_each_micro_batch_is_no_dry_run(golden, train):
    report = verify(golden(), train("halves zeroes_each"))
    assert (report.verdict, [found.cause for found in report.diagnosis]) == ("fail", ["accumulation"]), str(
        report
    )


def test_a_reference_may_update_by_hand_and_end_early(golden, train):
    short = golden("by_hand short")
    assert short.steps == 5 and "comes after" not in snap("show", Path(short)).output
    assert verify(short, train("halves")).passed
    assert verify(short, train("off_at_4")).first_step == 4


def test_a_reference_may_trace_and_profile_its_model(golden, train):
    assert verify(golden("traced profiled", 2), train("halves")).passed


def test_a_loss_that_cancels_is_held_to_the_size_of_its_terms(golden, train):
    assert verify(golden("cancels", 2), train("cancels halves")).passed
    assert verify(golden("cancels", 2), train("cancels off_at_2")).first_step == 2


def test_a_gradient_that_cancels_between_two_calls_is_held_to_their_size(golden, train):
    report = verify(golden("critic", 2), train("critic one_call"))
    assert report.passed, str(report)
    assert verify(golden("critic", 2), train("critic off_at_2")).first_step == 2


def test_a_contrastive_loss_under_another_split_could_not_run(golden, train):
    report = verify(golden("contrastive", 1), train("contrastive halves"))
    assert (
        report.verdict == "error"
        and "interact in the loss" in report.reason
        and "snap record" in report.reason
    )
    assert verify(golden("contrastive", 1), train("contrastive off_at_1")).verdict == "fail"


def test_later_steps_are_small_and_say_what_comes_after(golden, train):
    folder = Path(golden())
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (
        list(manifest["later_steps"]) == list(map(str, range(4, 11)))
        and "key" not in manifest["later_steps"]["9"]
    )
    assert sum(path.stat().st_size for path in folder.glob("later-*")) < 7 * 2000
    assert "what comes after step 10: a validation pass, a save" in str(verify(golden(), train()))
    assert snap("show", folder, "--check").code == snap("diff", folder, folder).code == 0


def test_a_norm_may_be_taken_before_a_sketched_steps_gradients_are_replaced(golden, train):
    report = verify(golden("clips", 5), train("norm_first"))
    assert report.passed and "step5/grad_norm" in [t.name for t in report.tensors if t.status == "pass"], str(
        report
    )


def test_a_schedule_is_compared_long_after_the_last_step(golden, train):
    assert verify(golden("warm_up", 2), train("warm_up halves")).passed
    report = verify(golden("warm_up", 2), train("warm_up longer"))
    assert failing(report) == ["step2/setting/schedule"] and "differs later: at step 2" in str(report), str(
        report
    )


def test_exact_still_judges_the_sketched_steps(golden, train):
    assert verify(golden(), train(), exact=True).passed
    assert "step9/grad/up.weight" in failing(verify(golden(), train("off_at_9"), exact=True))


def test_a_small_error_fails_once_it_has_lasted(golden, train):
    steps = [t for t in verify(golden(), train()).tensors if t.name.endswith("grad/up.weight")][3:]
    error = 0.75 * min(check.limit for tensor in steps for check in tensor.checks)
    assert verify(golden(), train(f"bias_from_10={error}")).passed
    report = verify(golden(), train(f"bias_from_4={error}"))
    assert (report.verdict, failing(report), report.diagnosis[0].cause) == ("fail", [], "lasting"), str(
        report
    )
    assert "grad/up.weight" in report.diagnosis[0].evidence and "over steps 4 to" in str(report)


def test_a_models_own_casts_are_lifted_where_the_reference_has_them_and_a_bug_elsewhere(golden, train):
    as_it_is, lifted = gradsnap.verify(golden("casts", 2), command=train("casts halves"))
    assert as_it_is.passed and "the reference's model casts" in str(as_it_is), str(as_it_is)
    assert lifted.passed and lifted.detectable_scale_error < 1e-5, str(lifted)
    assert verify(golden(), train("casts")).verdict == "fail"


def test_a_low_precision_reduction_is_reported_and_lifted(train, tmp_path):
    golden = gradsnap.record(tmp_path, command=train(), steps=2)
    assert "fp8" in json.loads((tmp_path / "manifest.json").read_text())["noise"]
    as_it_is, lifted = gradsnap.verify(golden, command=train("compressed", 2))
    assert as_it_is.passed and "The gradients were reduced in fp16." in as_it_is.notes, str(as_it_is)
    assert lifted.passed and "in fp16, and this run reduced them in fp32" in str(lifted), str(lifted)


def test_probes_disturb_a_backward_pass_however_it_is_started(train, tmp_path):
    def noise(word):
        gradsnap.record(tmp_path / word, command=train(word), steps=1, calibrate="bf16")
        return json.loads((tmp_path / word / "manifest.json").read_text())["noise"]["bf16"]["typical"]

    assert noise("engine") == noise("functional") == noise("plain")


def test_every_module_that_is_updated_by_hand_is_checked(tmp_path):
    script = SCRIPT.with_name("updated_by_hand.py")
    with serve() as on:
        golden = gradsnap.record(tmp_path / "golden", command=on(1, script), calibrate="fp32")
        report = verify(golden, on(2, script))
        updated = {t.name.partition("update/")[2] for t in report.tensors if t.status == "pass"} - {""}
        assert report.passed and len(updated) == 6, str(report)
        assert failing(verify(golden, on(1, script, "faster_decoder")))[0] == "step2/update/model1.weight"
        assert "in tensors of its own" in verify(golden, on(1, script, "own_sums")).reason
        refusal = snap("record", "--out", tmp_path / "other", "--", *on(1, script, "own_sums"))
        assert refusal.code == 2 and "in tensors of its own" in " ".join(refusal.output.split())


def test_a_model_that_a_compiled_function_calls_is_watched_and_still_compiled(golden, train):
    reference = golden("compiled_passes", 2)
    report = verify(reference, train("halves"))
    assert report.passed, str(report)
    report = verify(reference, train("compiled_passes miscompiled"))
    assert [found.cause for found in report.diagnosis] == ["compiler"], str(report)


def test_a_model_may_hold_torchscript_and_sparse_buffers(train, tmp_path):
    recorded = gradsnap.record(tmp_path, command=train("scripted sparse"), steps=2)
    report = verify(recorded, train("scripted sparse halves"))
    assert report.passed, str(report)


def test_frozen_weights_may_be_quantized(tmp_path):
    script = SCRIPT.with_name("quantized.py")
    with serve() as on:
        golden = gradsnap.record(tmp_path, command=on(1, script), steps=2)
        report = verify(golden, on(1, script, "halves"))
        assert report.passed, str(report)
        assert failing(verify(golden, on(1, script, "other_scale")))[0] == "weight/scaled.scale"


def test_probes_that_meet_over_a_fixed_port_are_made_again_alone(train, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "launches_that_fit", lambda ranks: 3)
    options = "--steps", 2, "--calibrate", "fp32", "--", *train()
    assert snap("record", "--out", tmp_path / "together", *options).code == 0
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("FIXED_PORT", str(free.getsockname()[1]))
    progress = []
    request = Request(command=train(), steps=2, calibrate="fp32")
    record_golden(request, tmp_path / "alone", False, progress.append)
    assert any("one at a time" in line for line in progress)
    together, alone = (
        json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("together", "alone")
    )
    assert together["noise"] == alone["noise"]


def test_experts_are_recorded_past_the_detailed_steps(tmp_path):
    with serve() as on:
        script = ROOT / "tests" / "scripts" / "loop.py", "--experts", 4
        golden = gradsnap.record(tmp_path, command=on(1, *script), calibrate="bf16", steps=4)
        reports = gradsnap.verify(golden, command=on(1, *script, "--precision", "bf16-mixed"))
    assert [report.verdict for report in reports] == ["pass", "pass"], "\n".join(map(str, reports))
