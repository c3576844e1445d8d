"""Saving after a step, and carrying on in new ranks. The conformance suite has the bugs that this must catch."""

import os
import pickle

import pytest
import torch
from architectures import write_config
from support import LLAMA, read_runs, snap

import gradsnap
from gradsnap.diagnosis.resuming import what_was_lost
from gradsnap.judge.checkpoint import lost_weights
from gradsnap.observe.instruments.state import summarize
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.sources.builtin.matrix import expand, second_half

PLUGINS = """
import os
from pathlib import Path

from gradsnap.sources.builtin.step import Loop

def noted(model, context):
    seen = max(float(parameter.std()) for parameter in model.parameters())
    with Path(__file__).with_name("seen").open("a") as file:
        print(os.getpid(), seen, file=file)
    context.shared(Loop).after_loading.append(lambda replay: setattr(replay, "loss_scale", 4.0))
    return model

def nudged(model, context):
    def nudge(replay):
        next(iter(replay.optimizer.state.values()))["exp_avg"].mul_(1 + 2**-20)

    context.shared(Loop).after_loading.append(nudge)
    return model

def doubled(model, context):
    next(model.parameters()).register_hook(lambda gradient: 2 * gradient)
    return model
"""


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resumed")
    model = write_config(
        folder / "config", "llama", num_hidden_layers=2, hidden_size=32, intermediate_size=32
    )
    options = {
        "rows": 4,
        "max_length": 9,
        "steps": 3,
        "optimizer": {"schedule": "cosine"},
        "calibrate": "fp32",
    }
    return gradsnap.record(folder / "golden", model=model, device="cpu", **options)


@pytest.mark.parametrize(
    "first, second, options",
    [
        ("single", "ddp:2", {}),
        ("fsdp2:3", "tp:2", {"async_save": True}),
        ("pp:2", "hsdp:4", {}),
        ("cp:2", "fsdp1:1", {"layout": "packed"}),
        ("zero2:2", "zero1:1", {}),
    ],
)
def test_resharding_passes_and_loses_nothing(golden, first, second, options):
    (report,) = gradsnap.verify(
        golden, strategy=first, resume_strategy=second, resume_after=1, device="cpu", **options
    )
    assert report.passed and len(report.notes) == 1 and f"under {second}" in report.notes[0], str(report)
    names = [tensor.name for tensor in report.tensors if tensor.status == "pass"]
    assert {"update/model.norm.weight", "step3/update/model.norm.weight"} <= set(names)


def test_new_processes_load_and_never_see_the_goldens_weights(golden, tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    (tmp_path / "snap.toml").write_text(
        f'[[matrix]]\ngoldens = "{os.fspath(golden)}"\nstrategy = "plugins.py:noted"\nresume_after = 2\n'
        'resume_strategy = "plugins.py:noted"\nasync_save = true\ndevice = "cpu"\n'
    )
    result = snap("verify", "--config", tmp_path / "snap.toml", "--json", tmp_path / "report.json")
    (one, spread), (other, no_spread) = map(str.split, (tmp_path / "seen").read_text().splitlines())
    assert result.code == 0 and one != other and float(spread) > 0.01 > float(no_spread), result.output
    (run,) = read_runs(tmp_path / "report.json")
    assert "--resume-after 2" in run["rerun"] and "--async-save" in run["rerun"]
    assert "No result shows it, but the loss scale was lost: it is 4, and was 1 when saved." in run["notes"]


def test_a_bug_of_the_second_layout_is_not_blamed_on_the_checkpoint(golden, tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    faulty = f"{tmp_path}/plugins.py:doubled"
    (report,) = gradsnap.verify(golden, resume_after=2, resume_strategy=faulty, device="cpu")
    assert (report.verdict, report.first_step, report.diagnosis[0].cause) == ("fail", 3, "scale"), str(report)
    assert "The checkpoint gave back all that was saved" in str(report)


def test_a_moment_that_is_not_given_back_fails_though_no_step_shows_it(golden, tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    (report,) = gradsnap.verify(
        golden, resume_after=2, resume_strategy=f"{tmp_path}/plugins.py:nudged", device="cpu"
    )
    failing = [tensor.name for tensor in report.tensors if tensor.status == "fail"]
    assert failing == ["step3/moment/exp_avg/model.embed_tokens.weight"], str(report)
    assert (report.verdict, report.first_step, report.diagnosis[0].cause) == ("fail", 3, "moments")


def test_what_cannot_be_resumed_could_not_run(golden):
    (own_format,) = gradsnap.verify(golden, strategy="fsdp1:2", resume_after=1, async_save=True, device="cpu")
    (no_masters,) = gradsnap.verify(golden, dtype="bf16", rtol=0.1, resume_after=1, device="cpu")
    assert (own_format.verdict, no_masters.verdict) == ("error", "error")
    assert "Drop --async-save" in own_format.reason and "Use bf16-mixed" in no_masters.reason


@pytest.mark.parametrize(
    "flags, phrase",
    [
        (["--resume-nproc", 2], "needs --resume-after"),
        (["--async-save"], "needs --resume-after"),
        (["--resume-after", 0], "whole numbers of 1 or more"),
        (["--resume-after", 3], "--steps 4 or more"),
        (["--resume-after", 1, "--resume-strategy", "fsdp"], "Did you mean"),
        (["--resume-after", 1, "--resume-nproc", 2], "resumed as single on 2 ranks"),
    ],
)
def test_bad_requests_are_refused(golden, flags, phrase):
    snap("verify", os.fspath(golden), *flags).refused(phrase)


def test_a_golden_without_steps_is_refused():
    snap("verify", LLAMA, "--resume-after", 1).refused("--steps 2 or more")


def test_the_second_half_keeps_the_layout_unless_told():
    options = {
        "strategy": "fsdp2",
        "nproc": 4,
        "resume_after": 1,
        "resume_strategy": "single,tp:2,pp,ddp+tp:2",
    }
    runs = [*expand("g", "sdpa", options)[0], *expand("g", "sdpa", options | {"resume_strategy": None})[0]]
    halves = [(after.strategy, after.nproc) for after in map(second_half, runs)]
    assert halves == [("single", 1), ("tp:2", 2), ("pp", 4), ("ddp+tp:2", 4), ("fsdp2", 4)]


def test_summaries_name_each_loss_by_itself(golden):
    model = golden.build_model()
    optimizer = golden.build_optimizer(model.parameters())
    model(**golden.batch()).loss.backward()
    optimizer.step()

    def state():
        return pickle.loads(pickle.dumps(summarize(model, Parameters(model, golden._manifest), [optimizer])))

    def lost(*ranks):
        return [cause.cause for cause in what_was_lost([saved], ranks)]

    saved, weight = state(), model.model.layers[1].mlp.up_proj.weight
    assert lost(state(), state()) == [] == lost_weights([saved], [state()], 2)
    with torch.no_grad():
        weight.copy_(weight.roll(1, 0))  # the same values, in other places
    assert lost(state()) == lost(saved, state()) == ["weights"]
    assert [t.name for t in lost_weights([saved], [state()], 2)] == [
        "step2/weight/model.layers.1.mlp.up_proj.weight"
    ]
    saved = state()
    optimizer.param_groups[1]["weight_decay"] = 0.1
    assert lost(state()) == ["optimizer"]
    saved = state()
    optimizer.state.clear()
    assert lost(state()) == ["moments", "step_count"]
