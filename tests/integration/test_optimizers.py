"""Schedules, Muon and the user's own optimizer."""

import dataclasses
import os
from unittest import mock

import pytest
import torch
import transformers
from fault_catalog import TIED
from support import snap
from torch import nn
from training_faults import tied

import gradsnap
from gradsnap.golden.manifest import OptimizerSettings
from gradsnap.sources.builtin.optimizer import make_schedule

OWN = """
import torch

def make(model, rate=0.01):
    norms = [p for name, p in model.named_parameters() if "norm" in name]
    rest = [p for name, p in model.named_parameters() if "norm" not in name]
    return torch.optim.RMSprop([{"params": norms, "lr": rate}, {"params": rest}], 1e-3, eps=1e-4, momentum=0.5)

def other(model):
    return make(model, 0.02)
"""
FUSED = """
import dataclasses

import torch
from training_faults import tied

def adamw(model, kind=torch.optim.AdamW):
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": (n - 1) / 10} for n in (1, 2)]
    return kind(groups, 1e-3, (0.9, 0.95), 1e-4, fused=True)

def case_with_adam():
    return dataclasses.replace(tied(), optimizer=lambda model: adamw(model, torch.optim.Adam))
"""


def record(folder, steps, case=tied, **optimizer):
    return gradsnap.record(
        folder, case=case, steps=steps, optimizer=optimizer, calibrate="fp32", device="cpu"
    )


@pytest.fixture(scope="module")
def scheduled(tmp_path_factory):
    return record(tmp_path_factory.mktemp("scheduled") / "golden", 4, schedule="linear", warmup=2)


def train(golden, make_schedule=None, advances=1):
    """The first report that fails, or else the last."""
    model = golden.build_model()
    optimizer = golden.build_optimizer(model.parameters())
    schedule = (make_schedule or golden.build_schedule)(optimizer)
    for step in range(1, golden.steps + 1):
        tied().loss(model, golden.batch(step=step))[0].backward()
        if not (report := golden.check(model)):
            break
        norm = nn.utils.clip_grad_norm_(model.parameters(), golden.optimizer_settings.clip)
        optimizer.step()
        for _ in range(advances):
            schedule.step()
        if not (report := golden.check_update(model, grad_norm=norm)):
            break
        optimizer.zero_grad()
    return report


@pytest.mark.parametrize("name", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 3])
def test_schedules_are_those_of_transformers(name, warmup):
    ours, theirs = (torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.5) for _ in range(2))
    schedules = (
        make_schedule(ours, OptimizerSettings(schedule=name, warmup=warmup), 7),
        transformers.get_scheduler(name.replace("constant", "constant_with_warmup"), theirs, warmup, 7),
    )
    for _ in range(7):
        assert ours.param_groups[0]["lr"] == pytest.approx(theirs.param_groups[0]["lr"])
        for stepped in (ours, theirs, *schedules):
            stepped.step()


def test_a_loop_with_the_goldens_schedule_passes(scheduled):
    train(scheduled).raise_for_failure()


def test_a_schedule_stepped_for_each_micro_batch_is_named(scheduled):
    report = train(scheduled, advances=2)
    assert (report.verdict, report.first_step, report.diagnosis[0].cause) == ("fail", 2, "schedule"), str(
        report
    )
    assert "only the learning rate differs: it is 0.001, and the golden's is 0.0005" in str(report)
    assert "after 2 steps, and 1 have been made: it may advance for each micro-batch" in str(report)


def test_a_missing_warm_up_is_named(scheduled):
    report = train(scheduled, advances=0, make_schedule=lambda optimizer: None)
    assert report.first_step == 1 and "its warm-up starts from 0" in str(report), str(report)


def test_the_rate_is_not_blamed_alone_when_more_differs(scheduled):
    def also_decays_more(optimizer):
        optimizer.param_groups[0]["weight_decay"] = 1.0
        return scheduled.build_schedule(optimizer)

    report = train(scheduled, also_decays_more, advances=2)
    assert report.verdict == "fail" and "only the learning rate" not in str(report), str(report)


def test_muons_budget_admits_other_roundings_and_not_shards(tmp_path):
    golden, iterate = (
        record(tmp_path / "golden", 2, name="muon"),
        torch.optim._muon._zeropower_via_newtonschulz,
    )

    def with_iteration(function):
        with mock.patch("torch.optim._muon._zeropower_via_newtonschulz", function):
            return train(golden)

    rounded_otherwise = with_iteration(lambda update, *rest: iterate(update / update.norm(), *rest))
    assert rounded_otherwise.passed and "Muon iterates in bf16" in rounded_otherwise.notes[0], (
        rounded_otherwise
    )
    on_shards = with_iteration(lambda update, *rest: torch.cat([iterate(u, *rest) for u in update.chunk(2)]))
    assert on_shards.verdict == "fail" and "each shard by itself" in str(on_shards), on_shards
    (flat,) = gradsnap.verify(golden, case=TIED, strategy="fsdp1", device="cpu")
    assert flat.verdict == "error" and "needs each matrix whole" in flat.reason


def test_an_optimizer_from_a_file_is_recorded_and_never_named(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    golden, own = tmp_path / "golden", f"{tmp_path}/own.py"
    flags = ["--case", TIED, "--device", "cpu"]
    recording = ["--steps", 2, "--schedule", "cosine", "--calibrate", "fp32", "--keep", golden]
    result = snap("check", *flags, *recording, "--optimizer", f"{own}:make", "--resume-after", 1)
    assert result.code == 0 and "own.py" not in (golden / "manifest.json").read_text(), result.output
    other = snap("verify", golden, *flags, "--optimizer", f"{own}:other")
    assert other.code == 1 and "norm" in other.output
    snap("verify", golden, *flags).refused("a golden never names code", "--optimizer FILE.py:NAME")
    snap("verify", golden, *flags, "--optimizer", "adamw").refused("recorded with custom")


def test_an_own_optimizer_takes_the_place_of_the_goldens(scheduled, tmp_path):
    (tmp_path / "fused.py").write_text(FUSED)
    (honest,) = gradsnap.verify(scheduled, case=TIED, optimizer=f"{tmp_path}/fused.py:adamw", device="cpu")
    (in_case,) = gradsnap.verify(scheduled, case=f"{tmp_path}/fused.py:case_with_adam", device="cpu")
    assert honest.passed and [cause.cause for cause in in_case.diagnosis] == ["optimizer"], (honest, in_case)


def test_a_cases_own_optimizer_is_recorded(tmp_path):
    case = dataclasses.replace(tied(), optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.25))
    golden = record(tmp_path / "golden", 1, case, clip=0)
    gradient, update = (golden._reader.tensor(f"{kind}/layers.0.up.bias") for kind in ("grad", "update"))
    torch.testing.assert_close(update, -0.25 * gradient)
    with pytest.raises(gradsnap.InputError, match="Build that yourself"):
        golden.build_optimizer([])
    with pytest.raises(gradsnap.InputError, match="brings its own lr"):
        record(tmp_path / "other", 1, case, lr=0.1)


@pytest.mark.parametrize(
    "flags, phrase",
    [
        (["--steps", 2, "--optimizer", "moun"], "Did you mean 'muon'"),
        (["--steps", 2, "--schedule", "cos"], "Did you mean 'cosine'"),
        (["--steps", 2, "--warmup", -1], "out of range"),
        (["--steps", 1, "--warmup", 1], "--steps 2 or more"),
        (["--schedule", "linear"], "need --steps"),
    ],
)
def test_bad_settings_are_refused(tmp_path, flags, phrase):
    snap("record", "--case", TIED, "--out", tmp_path / "golden", *flags).refused(phrase)
    assert not os.listdir(tmp_path)
