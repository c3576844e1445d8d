"""DeepSpeed, Megatron-Core and other libraries' kernels, against goldens from a CPU. Each has a planted bug."""

import subprocess
import sys

import pytest
from architectures import write_config
from support import ESM, LLAMA, ROOT, TORCHRUN

import gradsnap

pytestmark = pytest.mark.gpu
SCRIPTS = ROOT / "tests" / "scripts"


def all_pass(golden, count, **options):
    reports = gradsnap.verify(golden, device="cuda", timeout=200, **options)
    assert [report.verdict for report in reports] == ["pass"] * count, "\n".join(map(str, reports))
    return reports


def fails_with(bug, **options):
    (report,) = gradsnap.verify(
        LLAMA, device="cuda", strategy=f"{ROOT}/tests/gpu/kernel_bugs.py:{bug}", **options
    )
    assert report.verdict == "fail", str(report)


@pytest.mark.gpu("liger_kernel")
def test_liger():
    reports = all_pass(LLAMA, 6, backend="liger", dtype="fp32,bf16,bf16-mixed", layout="padded,packed")
    assert {t.status for report in reports for t in report.tensors if t.name == "logits"} == {"not_given"}
    # Afterwards, on the same ranks, to show that Liger's patches are gone.
    all_pass(LLAMA, 4, backend="liger,sdpa", strategy="ddp,fsdp2", nproc=2)
    fails_with("norm_backward_scaled", backend="liger")


def test_varlen():
    for golden in (LLAMA, ESM):
        reports = all_pass(golden, 4, backend="varlen", dtype="bf16,fp16-mixed", layout="padded,packed")
        assert {report.kernel for report in reports} == {"varlen"}
    all_pass(LLAMA, 3, backend="varlen", dtype="bf16-mixed", layout="packed", strategy="fsdp2,tp,pp", nproc=2)
    fails_with("documents_joined", backend="varlen", dtype="bf16", layout="packed")


@pytest.mark.gpu("torchao")
def test_torchao():
    reports = all_pass(LLAMA, 2, backend="torchao", dtype="fp8", layout="padded,packed")
    reports += all_pass(LLAMA, 2, backend="torchao", dtype="fp8", strategy="ddp,fsdp2", nproc=2)
    assert {report.observed_dtype for report in reports} == {"fp8"}
    fails_with("one_product_doubled", backend="torchao", dtype="fp8")


def test_flex():
    reports = all_pass(LLAMA, 2, backend="flex", dtype="fp32,bf16")
    reports += all_pass(LLAMA, 1, backend="flex", dtype="bf16", layout="packed")
    assert all(report.kernel.startswith("flex") for report in reports)


@pytest.mark.gpu("deepspeed")
def test_zero(tmp_path):
    script = SCRIPTS / "flat_stacks.py"
    golden = gradsnap.record(tmp_path, command=[sys.executable, script, "plain"])
    cases = {"zero1": "pass", "zero3 --precision bf16": "pass", "zero2 --bug divided_twice": "fail"}
    cases["zero2 --precision bf16 --bug divided_twice"] = "fail"
    for flags, verdict in cases.items():
        command = [*TORCHRUN, "--nproc-per-node=2", script, *flags.split(), "--device=cuda", "--accumulate=2"]
        reports = gradsnap.verify(golden, command=command, timeout=200)
        assert {report.verdict for report in reports} == {verdict}, str(reports)


@pytest.mark.gpu("deepspeed")
def test_zero_as_strategies():
    all_pass(LLAMA, 6, strategy="zero1,zero2,zero3", nproc=2, dtype="fp32,bf16-mixed")


@pytest.mark.gpu("megatron")
@pytest.mark.parametrize("flags", ["", "--dtype=bf16-mixed", "--bug"])
def test_the_megatron_example(tmp_path, flags):
    golden = LLAMA
    if flags != "--bug":
        golden = gradsnap.record(
            tmp_path / "golden", model=write_config(tmp_path / "config", "llama"), steps=2, device="cpu", rows=6,
            calibrate="fp32,bf16",
        )  # fmt: skip
    command = [
        *TORCHRUN,
        "--nproc-per-node=8",
        ROOT / "examples" / "megatron_core.py",
        golden,
        *flags.split(),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    print(done.stdout, done.stderr[-8000:])
    wanted = (0, 1) if flags == "--bug" else (4, 0)
    assert (
        tuple(sum(line.startswith(word) for line in done.stdout.splitlines()) for word in ("PASS", "FAIL"))
        == wanted
    )


@pytest.mark.gpu("megatron")
def test_an_unedited_megatron_script(tmp_path):
    def command(ranks, flags=""):
        return [*TORCHRUN, f"--nproc-per-node={ranks}", SCRIPTS / "with_megatron.py", *flags.split()]

    golden = gradsnap.record(tmp_path, command=command(1), steps=2)
    cases = [
        (8, "--tensor 2 --pipeline 2 --distributed-optimizer", "fp32", "pass"),
        (2, "--bf16", None, "pass"),
        (2, "--tensor 2 --bug", "fp32", "fail"),
    ]
    reports = [
        gradsnap.verify(golden, command=command(*case[:2]), dtype=case[2], timeout=200)[0] for case in cases
    ]
    assert [report.verdict for report in reports] == [case[3] for case in cases], "\n".join(map(str, reports))
