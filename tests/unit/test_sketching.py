"""A sketch's arithmetic: its random numbers, its pieces, and what crosses ranks."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sketch_scenarios import FAULTS, LAYOUTS, defined_sketch, fast_matrix_products, sketched_golden

from gradsnap.frameworks.adapter import FlatRange
from gradsnap.golden.generator import uniform
from gradsnap.launch.launcher import launcher
from gradsnap.launch.protocol import Job, Ranks
from gradsnap.observe.measure import sketching
from gradsnap.observe.measure.sketching import Item, cells_under, choose_bands, factors_of, sketch_pieces
from gradsnap.observe.snapshot.pieces import Piece


def added(key, pieces, shape, bands):
    total = np.zeros([-(-size // width) for size, width in zip(shape, bands, strict=True)])
    for piece, cells in zip(pieces, sketch_pieces([Item(key, bands, p) for p in pieces]), strict=True):
        total[cells_under(bands, piece.offset, piece.values.shape)] += cells
    return total


def test_the_random_numbers_and_factors_never_change():
    assert (uniform("seed", 2**33 - 2, 4, "cpu") * 2**24).tolist() == [9070135, -779919, 10773037, -10230539]
    assert factors_of("grad/w", 1, 5, 2, torch.device("cpu"), torch.float32).tolist() == [
        -1.008475422859192,
        0.9942857623100281,
    ]


def test_any_slice_of_the_random_numbers_can_be_made_by_itself():
    start = 2**24 - 100_000
    whole = uniform("seed", start, 200_000, "cpu")
    for at, count in ((0, 1), (65_535, 3), (99_990, 70_000)):
        assert torch.equal(uniform("seed", start + at, count, "cpu"), whole[at : at + count])


def test_the_random_numbers_make_a_matrix_with_no_structure():
    one, other = (uniform(seed, 0, 512**2, "cpu").view(512, 512) * math.sqrt(3) for seed in "ab")
    assert abs(one.mean()) < 4 / 512 and abs(one.std() - 1) < 0.005
    for moved in (other, one.T, *(one.flatten().roll(2**power).view_as(one) for power in range(17))):
        assert abs((one * moved).mean()) < 5 / 512
    assert torch.linalg.matrix_norm(one, 2) < 1.03 * 2 * math.sqrt(512)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_the_sketches_of_pieces_add_up_to_the_tensors(data):
    shape = data.draw(st.sampled_from([(1001,), (700, 37), (5, 300, 17), (40, 9, 3, 3), (300, 1)]))
    bands = tuple(data.draw(st.sampled_from([1, 2, 16, 256])) for _ in shape)
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    if data.draw(st.booleans(), label="flat ranges"):
        edges = sorted({0, values.numel(), *data.draw(st.sets(st.integers(0, values.numel()), max_size=3))})
        ranges = (FlatRange(values.flatten()[a:b], a, shape) for a, b in itertools.pairwise(edges))
        pieces = [Piece(box.values, box.offset) for held in ranges for box in held.boxes()]
    else:
        edges = [sorted({0, size, data.draw(st.integers(0, size))}) for size in shape]
        boxes = itertools.product(*map(itertools.pairwise, edges))
        pieces = [Piece(values[tuple(slice(*s) for s in box)], tuple(a for a, _ in box)) for box in boxes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sketching._SLAB_ELEMENTS, "cpu", 3000)
        found = added("grad/w", pieces, shape, bands)
    right = defined_sketch("grad/w", values, bands)
    assert np.linalg.norm(found - right) < 4e-7 * np.linalg.norm(right)


def test_a_sketch_is_in_true_fp32_however_long_its_bands_and_whatever_the_flags():
    values = torch.randn(8192, 64, generator=torch.Generator().manual_seed(0))
    with fast_matrix_products(), torch.autocast("cpu"):
        found = added("grad/w", [Piece(values, (0, 0))], values.shape, (4096, 1))
        assert torch.is_autocast_enabled("cpu")
    right = defined_sketch("grad/w", values, (4096, 1))
    assert np.linalg.norm(found - right) < 3e-7 * np.linalg.norm(right)


@pytest.mark.parametrize(
    ("key", "shape", "bands"),
    [
        ("grad/w", (4096, 14336), [64, 256]),
        ("step2/update/experts", (8, 14336, 4096), [1, 512, 256]),
        ("grad/bias", (50_257,), [16]),
        ("logits", (604, 128_256), [1, 2048]),
        ("logits", (604, 33), None),
        ("grad/norm", (8192,), None),
        ("activation/block", (100_000, 4), None),
    ],
)
def test_only_large_results_are_sketched(key, shape, bands):
    assert choose_bands(key, shape) == bands


def test_the_chance_that_a_sketch_shrinks_an_error_is_as_documented():
    def factors(axis):
        return factors_of("grad/w", axis, 0, 200_000, torch.device("cpu"), torch.float64)

    assert (factors(0) * factors(1)).abs().min() > 0.23  # one element
    # Two rows of one band that change places.
    kept = (factors(0)[1:] - factors(0)[:-1]).abs() / math.sqrt(2)
    for times in (10, 100, 1000):
        assert (kept < 1 / times).double().mean() < 1.7 / times
    # The same of two columns as well, all in one cell.
    kept = kept * (factors(1)[1:] - factors(1)[:-1]).abs() / math.sqrt(2)
    for times in (10, 100, 1000):
        assert (kept < 1 / times).double().mean() < 2 * math.log(times) / times


def test_ranks_check_every_copy_and_count_every_element_once(tmp_path):
    keys = [*(f"grad/{layout}/{fault}" for layout in LAYOUTS for fault in FAULTS), "grad/hole/none"]
    arguments = (tmp_path, sketched_golden(tmp_path, keys))
    with launcher() as ranks:
        job = Job(Ranks(4, "cpu"), "sketch_scenarios:judged", arguments, timeout=120)
        found, apart, saved = ranks.run(job, print)
    assert found["grad/hole/none"] == ("fail", "missing", 3, "of its 200 rows, held by no rank")
    for layout in LAYOUTS:
        assert found[f"grad/{layout}/none"][0] == "pass" and f"grad/{layout}/none" in saved
        status, _, _, where = found[f"grad/{layout}/element"]
        assert status == "fail" and "rank 2; fitted × " in where.replace("ranks 0, ", "rank "), where
        assert "rows 120 to 121" in where or "columns 8 to 11" in where
        for fault in ("nan", "infinity"):
            status, check, _, where = found[f"grad/{layout}/{fault}"]
            assert (status, check) == ("fail", "non_finite") and "rows 120 to 121, held by rank 2" in where
    assert apart == {f"grad/{layout}/element" for layout in LAYOUTS if layout != "rows"}
