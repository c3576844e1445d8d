"""Goldens of the user's own step."""

import json
import weakref

import pytest
import torch
from support import snap

import gradsnap

CASES = """
import torch
from torch import nn
import gradsnap

def make(*middle, loss=nn.functional.mse_loss):
    def model():
        net = nn.Sequential(nn.Linear(16, 32), *middle, nn.Linear(32, 16))
        net[0].bias.requires_grad_(False)
        return net
    def step(model, batch):
        output = model(batch["x"])
        return loss(output, batch["y"]), output
    x, y = torch.randn(2, 21, 16, generator=torch.Generator().manual_seed(0))
    return gradsnap.Case(model, {"x": x.requires_grad_(), "y": y}, step)

class Noisy(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5)

plain = lambda: make(nn.GELU(), nn.Dropout(0.5))
tanh = lambda: make(nn.GELU("tanh"), nn.Dropout(0.5))
random = lambda: make(Noisy())
batch_norm = lambda: make(nn.BatchNorm1d(32))

def tanh_backend(model, context):
    model[1] = nn.GELU("tanh")
    return model
"""


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    path = tmp_path_factory.mktemp("cases") / "cases.py"
    path.write_text(CASES)
    return path


@pytest.fixture(scope="module")
def golden(cases):
    return gradsnap.record(cases.parent / "golden", case=f"{cases}:plain")


def test_a_case_verifies_on_any_ranks(golden, cases):
    reports = gradsnap.verify(
        golden,
        case=f"{cases}:plain",
        strategy="ddp,fsdp2",
        nproc=2,
        accumulate="1,12",
        dtype="fp32,bf16,bf16-mixed",
    )
    reports.raise_for_failure()
    names = {"loss", "logits", "input_grad/x", "grad/0.weight", "grad/3.weight", "grad/3.bias"}
    assert {tensor.name for tensor in reports[0].tensors} == names
    assert gradsnap.verify(golden, case=f"{cases}:tanh")[0].verdict == "fail"


def test_a_golden_never_names_its_case(golden, cases):
    text = (cases.parent / "golden" / "manifest.json").read_text()
    assert "cases.py" not in text and json.loads(text)["parameters"]["0.bias"]["gradient"] == "frozen"
    snap("verify", cases.parent / "golden").refused("--case")


def test_a_backend_that_knowingly_differs_gets_its_own_sharp_golden(golden, cases, tmp_path):
    options = {"case": f"{cases}:plain", "backend": f"{cases}:tanh_backend"}
    assert not gradsnap.verify(golden, **options).passed
    own = gradsnap.record(tmp_path, from_golden=golden, **options)
    (report,) = gradsnap.verify(own, strategy="fsdp2:2", **options)
    assert report.passed and report.detectable_scale_error < 1e-4


def test_a_random_step_is_refused(cases, tmp_path):
    snap("record", "--case", f"{cases}:random", "--out", tmp_path, "--calibrate", "fp32").refused(
        "random or unstable"
    )


def test_rows_that_interact_are_warned_about(cases, tmp_path):
    result = snap("record", "--case", f"{cases}:batch_norm", "--out", tmp_path, "--calibrate", "fp32")
    assert result.code == 0 and "rows are split in two" in result.output


def test_recording_holds_one_large_model_at_a_time(tmp_path):
    alive, counts = weakref.WeakSet(), []

    def step(model, batch):
        model.cycle = [model]  # as hooks and wrappers make
        alive.add(model)
        counts.append(len(alive))
        return model(batch["x"]).square().mean()

    case = gradsnap.Case(lambda: torch.nn.Linear(2048, 2049), {"x": torch.randn(4, 2048)}, step)
    gradsnap.record(tmp_path / "golden", case=case, calibrate="fp32", device="cpu")
    assert len(counts) > 4 and max(counts) == 1
