"""Buffers that a step changes are among its results."""

import os

import pytest
import torch
from support import snap
from torch import nn

import gradsnap

QUICK = {"device": "cpu", "calibrate": "bf16,fp16"}
CASE = f"{__file__}:tracking"


class Tracker(nn.Module):
    """Keeps a running mean that nothing reads, so rows do not interact."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(16))
        self.register_buffer("constant", torch.ones(16))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0).to(self.mean.dtype), 0.1)
        return x


def mean_loss(model, batch):
    return 50 * (model(batch["x"]).float() - batch["y"]).square().mean()


def case(middle):
    x, y = torch.randn(2, 12, 16, generator=torch.Generator().manual_seed(0))
    return gradsnap.Case(lambda: nn.Sequential(nn.Linear(16, 16), middle()), {"x": x, "y": y}, mean_loss)


def tracking():
    return case(Tracker)


@pytest.fixture(scope="module")
def normed(tmp_path_factory):
    return gradsnap.record(tmp_path_factory.mktemp("normed"), case=case(lambda: nn.BatchNorm1d(16)), **QUICK)


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    return gradsnap.record(tmp_path_factory.mktemp("tracked"), case=tracking(), **QUICK)


def with_status(report, status):
    return {tensor.name for tensor in report.tensors if tensor.status == status}


def checked(golden, before=lambda model: None, after=lambda model: None):
    model = golden.build_model()
    before(model)
    mean_loss(model, golden.batch()).backward()
    after(model)
    return golden.check(model)


def test_an_honest_step_matches_its_buffers(normed):
    names = {f"new_buffer/1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")}
    report = checked(normed)
    assert report.passed and with_status(report, "pass") >= names


def test_a_running_mean_of_nan_fails(normed):
    report = checked(normed, after=lambda model: model[1].running_mean.fill_(torch.nan))
    assert with_status(report, "fail") == {"new_buffer/1.running_mean"}


def test_another_momentum_fails_and_is_named(normed):
    report = checked(normed, before=lambda model: setattr(model[1], "momentum", 0.101))
    assert with_status(report, "fail") == {"new_buffer/1.running_mean", "new_buffer/1.running_var"}
    assert [cause.cause for cause in report.diagnosis] == ["buffers"]


def test_a_buffer_that_the_step_leaves_alone_must_stay_finite(tracked):
    assert "new_buffer/1.constant" not in with_status(checked(tracked), "pass")
    report = checked(tracked, after=lambda model: model[1].constant.fill_(torch.inf))
    assert with_status(report, "fail") == {"new_buffer/1.constant"}


def test_a_split_excuses_a_buffer_and_a_repeated_fp16_pass_does_not_count_twice(tracked, tmp_path):
    reports = gradsnap.verify(
        tracked, case=CASE, dtype="fp32,fp16-mixed", accumulate="1,2", device="cpu", save=tmp_path
    )
    reports.raise_for_failure()
    assert [with_status(report, "weak") for report in reports] == [set(), {"new_buffer/1.mean"}] * 2
    assert "run the batch whole" in str(reports[1])
    codes = {
        "accumulate" in path.name: snap("diff", os.fspath(tracked), path).code
        for path in tmp_path.glob("*fp32*")
    }
    assert codes == {False: 0, True: 1}


class Rotary(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("table", torch.polar(torch.ones(8), torch.arange(8.0)), persistent)

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().view(-1, 8, 2))
        return torch.view_as_real(pairs * self.table).flatten(1).type_as(x)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_complex_buffer_keeps_its_imaginary_part(persistent, tmp_path):
    rotating = case(lambda: Rotary(persistent))
    golden, model = gradsnap.record(tmp_path / "golden", case=rotating, **QUICK), rotating.model()
    if persistent:
        model[1].table.zero_()
    golden.load_weights(model)
    assert torch.equal(model[1].table, Rotary(persistent).table)
    mean_loss(model, golden.batch()).backward()
    golden.check(model).raise_for_failure()
