"""Correct runs of architectures that the catalog's bugs do not use."""

import pytest
from bench_verdict import golden_for

import gradsnap


@pytest.mark.parametrize("architecture", ["gemma2", "roberta", "opt"])
def test_other_architectures_raise_no_false_alarm(architecture, tmp_path):
    golden = golden_for(tmp_path, architecture, 3, calibrate="bf16", rows=7)
    matrix = {"strategy": "fsdp2:2", "dtype": "fp32,bf16", "layout": "padded,packed"}
    gradsnap.verify(golden, device="cpu", **matrix).raise_for_failure()
