"""Unedited commands on a GPU, with more ranks than cards, against a golden from the CPU."""

import sys

import pytest
from support import ROOT

import gradsnap

pytestmark = pytest.mark.gpu
LOOP = ROOT / "tests" / "scripts" / "loop.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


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
    (report,) = gradsnap.verify(golden, command=command, dtype=asked, timeout=200)
    found = (report.verdict, report.nproc, report.dtype, [cause.cause for cause in report.diagnosis][:1])
    assert found == ("fail" if causes else "pass", ranks, dtype, causes), str(report)
