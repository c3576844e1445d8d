"""The built-in strategies `fsdp1`, `zero1`, `zero2` and `zero3`."""

import pytest
import torch
from support import LLAMA, snap
from torch import nn

import gradsnap


def test_on_ranks_of_our_own():
    """stack_scenarios.py has each of them in three dtypes, with optimizer steps."""
    result = snap("verify", LLAMA, "--strategy", "zero3,fsdp1", "--nproc", 2, "--device", "cpu")
    assert result.code == 0, result.output


class UnusedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(16, width) for width in (16, 32))

    def forward(self, x, choices):
        return torch.cat(
            [self.experts[choice](row)[None, :16] for row, choice in zip(x, choices, strict=True)]
        )


def unused_experts():
    """On two ranks, each calls only one."""
    batch = {
        "x": torch.randn(4, 16, generator=torch.Generator().manual_seed(0)),
        "choices": torch.arange(4) % 2,
    }
    return gradsnap.Case(Routed, batch, lambda model, rows: model(**rows).square().mean())


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(16, 16)
        self.layers = nn.ModuleList([UnusedExperts(), UnusedExperts()])

    def forward(self, x, choices):
        return self.layers[1](self.layers[0](self.stem(x), choices), choices)


def test_an_expert_that_gets_no_token_on_one_rank():
    options = ("--calibrate", "fp32", "--device", "cpu", "--nproc", 2, "--timeout", 60)
    result = snap(
        "check", "--case", f"{__file__}:unused_experts", "--strategy", "zero3,zero2,fsdp2", *options
    )
    assert "2 passed, 1 could not run" in result.output and "Use zero1" in result.output, result.output


def test_they_join_with_no_other():
    snap("verify", LLAMA, "--strategy", "zero3+tp:2").refused("cannot be joined")


@pytest.fixture
def own_zero2(tmp_path, monkeypatch):
    (tmp_path / "own_zero.py").write_text(
        "def strategy(model, context):\n"
        "    for parameter in model.parameters():\n"
        "        parameter.register_hook(lambda gradient: gradient * 2)\n"
        "    return model\n"
    )
    info = tmp_path / "own_zero-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: own_zero\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[gradsnap.strategies]\nzero2 = own_zero:strategy\nddp = own_zero:strategy\n"
        "[gradsnap.backends]\nliger = own_zero:strategy\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_a_plug_in_keeps_its_name_over_a_later_built_in(own_zero2):
    plugged, joined, older = gradsnap.verify(LLAMA, strategy="zero2,zero2+tp:1,ddp", device="cpu")
    for report in (plugged, joined):
        assert "all gradients are 2.00 × the golden" in str(report)
        assert any("installed plug-in" in note and "zero:zero2" in note for note in report.notes)
    assert older.passed and not any("plug-in" in note for note in older.notes)
    (backend,) = gradsnap.verify(LLAMA, backend="liger", device="cpu")
    assert "all gradients are 2.00 × the golden" in str(backend) and "liger:liger" in " ".join(backend.notes)


def test_gpu_backends_are_refused_on_a_cpu():
    reports = gradsnap.verify(LLAMA, backend="liger,varlen,torchao", dtype="bf16,fp8", device="cpu")
    assert [(report.verdict, "needs a CUDA GPU" in report.reason) for report in reports] == [
        ("error", True)
    ] * 3
    assert any("torchao runs only with --dtype fp8" in note for note in reports.left_out)


def test_doctor_says_which_can_run():
    output = snap("doctor").output
    assert "yes  fsdp1" in output and "yes  zero1, zero2, zero3" in output
    assert all(f"no   {name}" in output for name in ("liger", "varlen", "torchao"))
