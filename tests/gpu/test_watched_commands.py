"""Unedited commands on a GPU, with more ranks than cards, against a golden from the CPU."""

import sys

import pytest
from support import ROOT, TORCHRUN

import gradsnap
from gradsnap.observe.plan import Plan
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.supervisor import launch

pytestmark = pytest.mark.gpu
LOOP = ROOT / "tests" / "scripts" / "loop.py"


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return gradsnap.record(tmp_path_factory.mktemp("loop"), command=[sys.executable, LOOP])


@pytest.mark.parametrize(
    ("ranks", "flags", "asked", "dtype", "causes"),
    [
        (8, "--batch 2 --wrap fsdp2 --precision bf16-mixed", None, "bf16-mixed", []),
        (2, "--batch 8 --precision fp16-mixed --optimizer fused", None, "fp16-mixed", []),
        (2, "--batch 8 --tf32", None, "tf32", []),
        (2, "--batch 8 --tf32 --precision bf16-mixed", "fp32", "fp32", []),
        (2, "--batch 8 --bug mean_of_means", None, "fp32", ["normalisation"]),
    ],
)
def test_ranks_share_the_card_and_their_precision_is_observed(golden, ranks, flags, asked, dtype, causes):
    command = [*TORCHRUN, "--nproc-per-node", ranks, LOOP, "--device", "cuda", *flags.split()]
    report, *lifted = gradsnap.verify(golden, command=command, dtype=asked, timeout=200)
    assert [(other.verdict, other.dtype) for other in lifted] == (
        [] if dtype == "fp32" else [("pass", "fp32")]
    )
    found = (report.verdict, report.nproc, report.dtype, [cause.cause for cause in report.diagnosis][:1])
    assert found == ("fail" if causes else "pass", ranks, dtype, causes), str(report)


@pytest.mark.parametrize("guard", ["namespace", "landlock"])
def test_two_ranks_pass_under_each_guard_and_change_no_file(golden, guard, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSNAP_GUARD", guard)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoint.pt").write_text("old")
    flags = ["--device", "cuda", "--batch", 8, "--save-after", 1]
    (report,) = gradsnap.verify(golden, command=[*TORCHRUN, "--nproc-per-node", 2, LOOP, *flags], timeout=200)
    assert (report.verdict, report.nproc, report.guard) == ("pass", 2, guard), str(report)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"checkpoint.pt": b"old"}


def test_a_run_on_the_cpu_beside_a_gpu_that_torch_cannot_use_is_no_pass(golden):
    command = ["env", "CUDA_VISIBLE_DEVICES=99", sys.executable, LOOP]
    (report,) = gradsnap.verify(golden, command=command, timeout=200)
    assert report.verdict == "error" and "a GPU that torch cannot use" in report.reason, str(report)


@pytest.mark.parametrize(
    ("script", "reference", "correct", "wrong"),
    [
        ("lookup.py", "harness average", "harness average sparse validates other_seed", "harness wide_queue"),
        ("habits.py", "profiled", "traced gc_frozen profiled halves", "profiled off_at_4"),
        ("derivatives.py", "per_sample", "per_sample", "per_sample bug"),
    ],
)
def test_a_script_may_make_cuda_its_default_device(tmp_path, script, reference, correct, wrong):
    def command(words):
        return [sys.executable, LOOP.with_name("on_cuda.py"), LOOP.with_name(script), *words.split()]

    golden = gradsnap.record(tmp_path, command=command(reference), calibrate="fp32", steps=4)
    reports = [gradsnap.verify(golden, command=command(words), timeout=200)[0] for words in (correct, wrong)]
    assert [report.verdict for report in reports] == ["pass", "fail"], "\n".join(map(str, reports))


PINS_SHARED_MEMORY = """
import torch
shared = torch.ones(2**20).share_memory_()
code = torch.cuda.cudart().cudaHostRegister(shared.data_ptr(), 4 * shared.numel(), 0)
print(int(code), torch.compile(lambda x: (2 * x).sum())(shared.cuda()).item())
"""


@pytest.mark.parametrize("guard", ["namespace", "landlock"])
def test_cuda_can_pin_shared_memory_and_compile_under_each_guard(guard, tmp_path, monkeypatch):
    """NCCL pins it between cards that have no direct link."""
    monkeypatch.setenv("GRADSNAP_GUARD", guard)
    with launch(Command([sys.executable, "-c", PINS_SHARED_MEMORY]), Plan(1), tmp_path, 200) as running:
        running.wait()
        assert "0 2097152.0" in running.output, running.output
