"""Sketches and their random numbers on a GPU."""

import numpy as np
import pytest
import torch
from architectures import write_config
from sketch_scenarios import defined_sketch, fast_matrix_products

import gradsnap
from gradsnap.golden import reader
from gradsnap.golden.generator import uniform
from gradsnap.golden.manifest import Manifest, TaskEntry
from gradsnap.golden.writer import Writer
from gradsnap.observe.measure.sketching import Item, choose_bands, sketch_pieces
from gradsnap.observe.snapshot.pieces import Piece
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.builtin.recording.storing import InputStore

pytestmark = pytest.mark.gpu


def test_the_random_numbers_are_the_cpus():
    start, count = 2**33 - 100_000, 2**24 + 200_000
    assert torch.equal(uniform("seed", start, count, "cuda").cpu(), uniform("seed", start, count, "cpu"))


@pytest.mark.parametrize("shape", [(4096, 4096), (50_257, 256), (8, 1000, 520), (100_000,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sketch_is_in_true_fp32_under_tf32_and_autocast(shape, dtype):
    values, bands = torch.randn(shape, device="cuda", dtype=dtype), tuple(choose_bands("grad/w", shape))
    with fast_matrix_products(), torch.autocast("cuda"):
        (found,) = sketch_pieces([Item("grad/w", bands, Piece(values, (0,) * len(shape)))])
    right = defined_sketch("grad/w", values, bands)
    assert np.linalg.norm(found - right) < 3e-7 * np.linalg.norm(right)


@pytest.mark.parametrize(("recorded_on", "verified_on"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")])
def test_a_sketched_golden_serves_both_devices(tmp_path, recorded_on, verified_on):
    sizes = {"hidden_size": 512, "intermediate_size": 1400, "vocab_size": 20_001, "initializer_range": 0.03}
    model = write_config(tmp_path / "model", "llama", num_hidden_layers=2, **sizes)
    options = {"rows": 5, "max_length": 21, "calibrate": "bf16", "device": recorded_on}
    golden = gradsnap.record(tmp_path / "golden", model=model, sketch=True, **options)
    reports = gradsnap.verify(golden, strategy="single,fsdp2:2", dtype="fp32,bf16", device=verified_on)
    reports.raise_for_failure()
    assert all(report.sketched for report in reports)


def test_seeded_weights_are_drawn_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_CACHE_BYTES", 0)
    manifest = Manifest(TaskEntry("causal_lm", [1], str(tmp_path)), sketched=True)
    writer = Writer(tmp_path, manifest)
    InputStore(Request(str(tmp_path)), writer).add_weight("w", 1 + torch.randn(9001, 3001))
    writer.flush()
    source = reader.Reader(tmp_path, manifest)
    drawn = [
        part for _, part in source.stream(source.windows("weight/w", [(0, 9001)]), torch.device("cuda", 0))
    ]
    assert manifest.tensors["weight/w"].seeded and torch.equal(
        torch.cat(drawn).cpu(), source.tensor("weight/w")
    )
