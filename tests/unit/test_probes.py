"""Calibration by itself: which probes run, what each does to the arithmetic, and how their errors pool."""

import numpy as np
import pytest
import torch
from support import LLAMA

from gradsnap.calibrate.noise import Noise
from gradsnap.calibrate.probes import many_probes
from gradsnap.golden.changes import input_changes
from gradsnap.golden.manifest import OptimizerSettings
from gradsnap.golden.parsing import read_manifest
from gradsnap.observe.perturb import emulation
from gradsnap.observe.plan import Probe
from gradsnap.precision import PRECISIONS


@pytest.mark.parametrize(
    ("dtypes", "steps", "noises"),
    [
        (["fp32"], False, {"fp32"}),
        (["fp32"], True, {"fp32", "amplified"}),
        (["bf16-mixed"], False, {"fp32", "bf16", "bf16@cpu"}),
        (["tf32"], False, {"fp32", "bf16", "fp16"}),
        (["fp8"], False, {"fp32", "bf16", "fp8"}),
    ],
)
def test_only_the_probes_that_the_dtypes_need_are_planned(dtypes, steps, noises):
    probes = many_probes({PRECISIONS[name].noise for name in dtypes}, OptimizerSettings() if steps else None)
    assert {probe.noise for probe in probes} == noises
    assert len({probe.seed for probe in probes}) == len(probes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_random_rounding_lands_on_a_neighbour_without_bias(dtype):
    unit = torch.finfo(dtype).eps
    rounded = emulation.round_at_random(
        torch.full((20_000,), 1 + unit / 4), dtype, torch.Generator().manual_seed(0)
    )
    assert set(rounded.tolist()) == {1, 1 + unit}
    assert (rounded > 1).float().mean() == pytest.approx(0.25, abs=0.02)


def test_fp8_keeps_three_bits_at_any_scale():
    values = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    for scale in (1e-6, 1, 1e6):
        error = emulation.quantize(values * scale, torch.float8_e4m3fn, 1.0) / scale - values
        assert 2**-6 < error.norm() / values.norm() < 2**-4


def test_low_precision_products_accumulate_in_fp32():
    ones = torch.ones(1, 1000, dtype=torch.bfloat16)
    with emulation.WideAccumulation(Probe("bf16", "bf16-mixed", 0)):
        total = ones @ ones.T
    assert (total.dtype, total.item()) == (torch.bfloat16, 1000)


def test_a_floor_raises_only_what_is_below_it():
    noise = Noise(np.array([1.0, 5.0]), 4).at_least(Noise(np.array([1.0, 1.0]), 1).times(3), None)
    assert (noise.values.tolist(), noise.probes) == ([3, 5], 4)


def test_changed_inputs_are_named_and_new_config_defaults_are_not():
    old, new = read_manifest(LLAMA), read_manifest(LLAMA)
    new.task.config["a_later_default"] = 1
    assert input_changes(old, new) == []
    new.task.config["rms_norm_eps"], new.tensors["batch/labels"].checksums = 0.5, ["0"]
    assert input_changes(old, new) == [
        "1 batch tensors differ, first batch/labels",
        "config rms_norm_eps 1e-05 -> 0.5",
    ]
