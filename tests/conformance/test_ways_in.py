"""The built-in step, a user's loop and an unedited command must judge the same training alike.

It is all in one file so that one worker records each golden, once.
"""

import dataclasses
from pathlib import Path

import pytest
from fault_catalog import CATALOG, FAULTS_FILE, GOLDENS
from support import ROOT, read_runs, snap
from ways_in import FAULTS, LAYOUT_OF, WAYS, Layout, Trial, trial_of, ways_in

from gradsnap.golden.parsing import read_manifest

# Every bug of the catalog has a layout in ways_in.py, or a reason here.
BUILT_IN_ONLY = {
    "backward_scales_frozen": "It is in Transformer Engine's FP8 scales, which need a GPU.",
}

# Causes that are right, besides the catalog's, because of what one way in sees or does not see.
OTHER_RIGHT_CAUSES = {
    ("command", "rate_times_ranks"): {"schedule"},  # its golden has the reference's learning rates
    # A loop's checkpoint is never seen, so it is told what follows: a wrong update, or wrong state.
    ("loop", "moments_dropped"): {"optimizer"},
    ("loop", "step_count_reset"): {"optimizer"},
    ("loop", "masters_from_bf16"): {"stale_state"},
    ("loop", "data_restarted"): {"stale_state"},  # that state is the place in the data
}

# The built-in step names the module that first reads a wrong value. A command names the one that made it.
MODULE_FOR_A_COMMAND = {
    "branch_folded_away": "model.layers.2.mlp",  # a hook between two of its parts
    "nan_gradients": "model.layers.2.mlp",
    "sliding_window_dropped": "model",  # which makes the mask
}

CASES = Path(__file__).with_name("policy_cases.py")
KINDS = GOLDENS | {
    # The benchmark's, with fewer steps and tokens.
    "decoder": GOLDENS["decoder"] | {"max_length": 31},
    "steps": GOLDENS["steps"] | {"steps": 2, "max_length": 31},
    "esm": GOLDENS["esm"] | {"max_length": 31},
    "window": GOLDENS["window"] | {"rows": 5},
    "experts": GOLDENS["experts"] | {"calibrate": "fp32,bf16", "max_length": 31},
    # And those of the policies below.
    "scheduled-bf16": GOLDENS["scheduled"] | {"calibrate": "bf16"},
    "convolution-bf16": GOLDENS["convolution"] | {"calibrate": "bf16"},
    "format-1": {"folder": ROOT / "tests/compat/frozen/format-1-experts"},
    "buffers": {"case": f"{CASES}:averaging"},
    "batch-norm": {"case": f"{CASES}:batch_norm", "split": 2},
    # With both betas at 0, no step reads the moments.
    "forgetful": {"case": f"{CASES}:plain", "steps": 3, "optimizer": {"beta1": 0.0, "beta2": 0.0}},
    "wide": {"case": f"{CASES}:plain", "steps": 2},
}


def planted(bug, golden, parallel="single", dtype="fp32"):
    """One of faults.py's strategies, on another golden or in another precision than the catalog's."""
    layout = Layout(parallel)
    options = {"strategy": f"{FAULTS_FILE}:{bug}", "nproc": layout.ranks}
    return Trial(golden, layout, dtype, bug, builtin=tuple(options.items()))


FAULT_NAMED = {fault.name: fault for fault in FAULTS}
TWINS = list(dict.fromkeys(trial_of(fault).twin() for fault in FAULTS))
# A loop shows the least, and in bf16 these two bugs leave its loss within the tolerance.
HIDDEN_BY_BF16 = [
    dataclasses.replace(trial_of(fault, fault.dtypes[1]), golden=f"{fault.golden}-bf16")
    for fault in (FAULT_NAMED["masters_from_bf16"], FAULT_NAMED["convolution_crosses_documents"])
]
SOUND_BUFFERS = Trial("buffers")
SPOILT_BUFFERS = {
    Trial("buffers", case=f"{CASES}:average_misshapen"): "new_buffer/average",
    Trial("buffers", case=f"{CASES}:table_moved"): "new_buffer/table",
    Trial("buffers", case=f"{CASES}:table_misshapen"): "new_buffer/table",
}
OTHER_SPLIT, SAME_SPLIT = Trial("batch-norm"), Trial("batch-norm", Layout("ddp"))
BUG_IN_SAME_SPLIT = planted("divided_twice", "batch-norm", "ddp")
ROUTER, WRONG_ROUTER = Trial("experts", dtype="bf16"), planted("wrong_router", "experts", dtype="bf16")
OLD_ROUTER = Trial("format-1")
OLD_WRONG_ROUTERS = [planted("wrong_router", "format-1", dtype=dtype) for dtype in ("fp32", "bf16")]


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    with ways_in(tmp_path_factory.mktemp("work"), KINDS) as ways:
        yield ways


@pytest.fixture(scope="module")
def report_of(ways, request):
    """The report that decides. The loops of all the selected tests' trials run first, together."""
    parameters = (item.callspec.params for item in request.session.items if hasattr(item, "callspec"))
    ways.run_loops([given["trial"] for given in parameters if given.get("way") == "loop"])
    return lambda way, trial: ways.run(way, trial)[-1]


def through(trials, ways=WAYS):
    return pytest.mark.parametrize(("trial", "way"), [(t, way) for t in trials for way in ways], ids=str)


def causes_of(report):
    return [cause.cause for cause in report.diagnosis]


def failing(report):
    return [tensor.name for tensor in report.tensors if tensor.status == "fail"]


def assert_caught(way, fault, report):
    assert (report.verdict, report.first_step) == ("fail", fault.step), str(report)
    other_right = OTHER_RIGHT_CAUSES.get((way, fault.name), set())
    assert set(fault.wrong_causes(causes_of(report))) <= other_right, str(report)
    assert not fault.is_wrong_module(report.first_module), str(report)


def test_every_bug_goes_through_all_ways_or_has_a_reason():
    assert sorted([*LAYOUT_OF, *BUILT_IN_ONLY]) == sorted(fault.name for fault in CATALOG)
    assert {bug for _, bug in OTHER_RIGHT_CAUSES} <= LAYOUT_OF.keys()
    assert MODULE_FOR_A_COMMAND.keys() <= {fault.name for fault in FAULTS if fault.module}


@through(map(trial_of, FAULTS))
def test_a_bug_fails_at_its_step_with_no_wrong_cause_or_module(report_of, trial, way):
    fault, report = FAULT_NAMED[trial.bug], report_of(way, trial)
    assert_caught(way, fault, report)
    if way == "built-in":
        assert fault.causes & set(causes_of(report)) and report.first_module == fault.module, str(report)
    if way == "command":
        module = MODULE_FOR_A_COMMAND.get(fault.name, fault.module)
        assert report.first_module == module, str(report)


@through(HIDDEN_BY_BF16, ["loop"])
def test_a_loop_in_bf16_fails_with_no_wrong_cause_or_module(report_of, trial, way):
    assert_caught(way, FAULT_NAMED[trial.bug], report_of(way, trial))


@through(TWINS)
def test_the_correct_twin_of_each_layout_passes(report_of, trial, way):
    report = report_of(way, trial)
    assert report.passed, str(report)


@through([SOUND_BUFFERS])
def test_sound_buffers_pass(report_of, trial, way):
    report = report_of(way, trial)
    assert report.passed, str(report)


@through(SPOILT_BUFFERS)
def test_a_buffer_that_is_misshapen_or_should_stand_still_fails(report_of, trial, way):
    report = report_of(way, trial)
    assert (report.verdict, failing(report)) == ("fail", [SPOILT_BUFFERS[trial]]), str(report)


@pytest.mark.parametrize("way", ["built-in", "command"])  # a loop's checkpoint is never seen
def test_lost_moments_fail_though_no_later_step_shows_it(ways, way):
    usual = trial_of(FAULT_NAMED["moments_dropped"])
    trial = dataclasses.replace(usual, golden="forgetful", case=KINDS["forgetful"]["case"])
    (report,) = ways.run(way, trial)
    assert (report.verdict, report.first_step, causes_of(report)) == ("fail", 3, ["moments"]), str(report)
    assert {name.split("/")[1] for name in failing(report)} == {"moment"}


@pytest.mark.parametrize("sketch", [False, True], ids=["full", "sketched"])
def test_a_diff_of_two_commands_goldens_compares_their_updates(ways, tmp_path, sketch):
    trials = {
        "first": Trial("wide", Layout(accumulate=2)),
        "other-layout": Trial("wide", Layout("ddp")),
        "other-decay": Trial("wide", Layout(accumulate=2), bug="decay_everywhere"),
    }
    first, *others = (ways.record_command(tmp_path / name, t, sketch=sketch) for name, t in trials.items())
    assert read_manifest(first).sketched == sketch
    for other, code, status in zip(others, (0, 1), ("pass", "fail"), strict=True):
        result = snap("diff", first, other, "--json", tmp_path / "report.json")
        assert result.code == code, result.output
        statuses = {t["name"]: t["status"] for t in read_runs(tmp_path / "report.json")[0]["tensors"]}
        assert statuses["update/layers.0.1.weight"] == status, result.output
        assert statuses["update/layers.0.0.weight"] == statuses["grad/layers.0.1.weight"] == "pass", (
            result.output
        )


@through([OTHER_SPLIT])
def test_batch_norm_under_another_split_could_not_run(report_of, trial, way):
    report = report_of(way, trial)
    assert report.verdict == "error" and "good for 2 parts, and this run has 1 part" in report.reason, str(
        report
    )
    assert way != "command" or "layers.0.1 (BatchNorm1d)" in report.reason


@through([SAME_SPLIT, BUG_IN_SAME_SPLIT])
def test_batch_norm_under_the_same_split_is_judged(report_of, trial, way):
    report = report_of(way, trial)
    assert (report.verdict, causes_of(report)) == (("fail", ["scale"]) if trial.bug else ("pass", [])), str(
        report
    )


@through([ROUTER])
def test_near_ties_in_bf16_are_replayed_and_reported(report_of, trial, way):
    report = report_of(way, trial)
    assert report.passed and report.dtype == "bf16" and report.replayed_ties, str(report)
    assert f"{report.replayed_ties} near-ties" in str(report)


@through([WRONG_ROUTER])
def test_replay_does_not_excuse_a_wrong_router(report_of, trial, way):
    report = report_of(way, trial)
    assert (report.verdict, report.dtype) == ("fail", "bf16"), str(report)


@through([OLD_ROUTER, *OLD_WRONG_ROUTERS], ["built-in", "loop"])  # no command has a version 1 golden
def test_a_version_1_golden_lets_no_wrong_router_through(report_of, trial, way):
    report = report_of(way, trial)
    assert report.verdict == ("fail" if trial.bug else "pass"), str(report)
