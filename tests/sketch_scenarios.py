"""What tests/test_sketching.py has every rank do, and the sketch as docs/format.md defines it."""

import contextlib
import math

import numpy as np
import torch
from support import handmade_golden

from gradsnap.golden.reader import Reader
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.rules import Rule
from gradsnap.launch import collective
from gradsnap.observe.measure.sketching import choose_bands, factors_of
from gradsnap.observe.run import measured, whole_results
from gradsnap.observe.snapshot.pieces import Piece, Snapshot

SHAPE = (200, 130)


def defined_sketch(key, values, bands):
    cells = values.double().cpu().numpy()
    for axis, width in enumerate(bands):
        if width > 1:
            factors = factors_of(key, axis, 0, cells.shape[axis], torch.device("cpu"), torch.float64).numpy()
            cells = np.moveaxis(np.moveaxis(cells, axis, -1) * factors, -1, axis)
            cells = np.add.reduceat(cells, range(0, cells.shape[axis], width), axis)
    return cells


@contextlib.contextmanager
def fast_matrix_products():
    """TF32 on a GPU, and bf16 on a CPU that has it. Sketching must leave the setting as it finds it."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.set_float32_matmul_precision(before)


def gradient():
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))


def sketched_golden(folder, keys):
    bands = choose_bands("grad/w", SHAPE)
    cells = {key: torch.from_numpy(defined_sketch(key, gradient(), bands)).float() for key in keys}
    manifest = handmade_golden(folder, cells, 1e-6).manifest
    manifest.sketched = True
    for key in keys:
        manifest.tensors[key].shape, manifest.tensors[key].bands = list(SHAPE), bands
    return manifest


# For each of 4 ranks, its boxes: top, bottom, left and right.
LAYOUTS = {
    "rows": [[(50 * rank, 50 * rank + 50, 0, 130)] for rank in range(4)],
    "replicas": [[(0, 200, 0, 130)]] * 4,
    "columns, twice": [[(0, 200, 0, 65)], [(0, 200, 65, 130)]] * 2,
    "overlapping": [[(0, 200, 0, 130)], [(0, 101, 0, 130)], [(99, 200, 0, 130)], [(7, 150, 3, 77)]],
    "twice on one rank": [[], [], [(0, 200, 0, 130)] * 2, []],
}
HOLE = [[(0, 100, 0, 130)], [(0, 100, 0, 130)], [(100, 200, 0, 129)], [(100, 197, 129, 130)]]
FAULTS = {"none": 0.0, "element": 0.1, "nan": math.nan, "infinity": math.inf}


def judged(folder, manifest):
    """A fault lies in row 120 and column 10 of rank 2's last piece, which a first copy never is."""
    snapshot = Snapshot()
    for key in manifest.keys("grad"):
        _, layout, fault = key.split("/")
        boxes = LAYOUTS.get(layout, HOLE)[collective.rank()]
        for number, (top, bottom, left, right) in enumerate(boxes, 1):
            values = 4 * gradient()
            values[120, 10] += FAULTS[fault] if (collective.rank(), number) == (2, len(boxes)) else 0
            snapshot.add(key, Piece(values[top:bottom, left:right], (top, left), 4.0))
    comparison = Comparison(Reader(folder, manifest), Rule(), "fp32", "cpu")
    comparison.add(phase := measured(snapshot, comparison.reader))
    found = {t.name: (t.status, t.worst.name, t.worst.value, t.worst.where) for t in comparison.tensors}
    assert all(other == found for other in collective.gather(found))
    gaps = {
        key for key, stats in comparison.first_failure.phase.measurement.stats.items() if stats.replica_gap
    }
    return (
        found,
        gaps,
        {key for key, whole in whole_results(phase, manifest) if torch.equal(whole, gradient())},
    )
