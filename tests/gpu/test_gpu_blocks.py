"""Block by block on a GPU."""

import pytest
import torch
from architectures import write_config
from support import SIZES

import gradsnap
from gradsnap.golden import generator
from gradsnap.golden.parsing import read_manifest
from gradsnap.sources.builtin.recording.recorder import record_into
from gradsnap.sources.builtin.recording.request import Request

pytestmark = pytest.mark.gpu


def test_seeded_weights_come_from_the_fused_kernel():
    assert generator._fastest_numbers(torch.device("cuda", 0)) is not generator._numbers


def test_a_golden_recorded_so_passes_both_ways_with_the_noise_of_a_whole_one(tmp_path):
    model = write_config(tmp_path / "model", "llama", **SIZES)
    for name in ("whole", "blocks"):
        (tmp_path / name).mkdir()
        request = Request(str(model), sketch=True, calibrate="bf16", block_by_block=name == "blocks")
        record_into(request, tmp_path / name, "cuda", lambda line: None)
    whole, blocks = (read_manifest(tmp_path / name) for name in ("whole", "blocks"))
    assert blocks.losses == pytest.approx(whole.losses, rel=1e-6)
    for name in ("fp32", "bf16"):
        assert blocks.noise[name].typical == pytest.approx(whole.noise[name].typical, rel=0.3)
    reports = gradsnap.verify(tmp_path / "blocks", dtype="fp32,bf16", device="cuda", block_by_block=True)
    reports += gradsnap.verify(tmp_path / "blocks", dtype="fp32,bf16", device="cuda")
    reports.raise_for_failure()
