"""compare/ by itself: hand-made goldens and snapshots, with no model and no ranks."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import handmade_golden
from torch.multiprocessing.reductions import StorageWeakRef

from gradsnap.frameworks.adapter import FlatRange
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.rules import Override, Rule
from gradsnap.judge.tolerances import FP32_MARGIN, NORM_MARGIN
from gradsnap.observe.measure.full import FullMeasurer
from gradsnap.observe.measure.ranks import RankSums, combine
from gradsnap.observe.measure.statistics import Part
from gradsnap.observe.measure.summing import SliceSums
from gradsnap.observe.run import measured
from gradsnap.observe.snapshot.pieces import Piece, Snapshot

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
KEY, NOISE = "grad/w", 1e-3


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def stats_of(reader, ranks):
    """`ranks` holds each one's pieces."""
    measurer, sums = FullMeasurer(reader), []
    for pieces in ranks:
        snapshot = Snapshot()
        for piece in pieces:
            snapshot.add(KEY, piece)
        sums.append(RankSums(measurer.parts(snapshot, None), {}, set()))
    return combine(sums, measurer).stats[KEY]


def cut_into_boxes(values, data):
    edges = [
        sorted({0, size, *data.draw(st.lists(st.integers(0, size), max_size=3))}) for size in values.shape
    ]
    for spans in itertools.product(*map(itertools.pairwise, edges)):
        yield Piece(values[tuple(slice(*span) for span in spans)], tuple(start for start, _ in spans))


def cut_into_ranges(values, data):
    flat = values.flatten()
    edges = sorted({0, len(flat), *data.draw(st.lists(st.integers(0, len(flat)), max_size=5))})
    for start, stop in itertools.pairwise(edges):
        for box in FlatRange(flat[start:stop], start, tuple(values.shape)).boxes():
            yield Piece(box.values, box.offset)


@seeded
@given(
    shape=st.lists(st.integers(1, 7), max_size=4),
    cut=st.sampled_from([cut_into_boxes, cut_into_ranges]),
    size=st.integers(1, 5),
    replicas=st.integers(1, 2),
    data=st.data(),
)
def test_any_cutting_among_ranks_gives_the_same_statistics(
    tmp_path_factory, shape, cut, size, replicas, data
):
    golden, candidate = random(*shape), random(*shape, seed=1)
    reader = handmade_golden(tmp_path_factory.mktemp("golden"), {KEY: golden}, NOISE)
    ranks = [[] for _ in range(size)]
    for piece in cut(candidate, data):
        ranks[data.draw(st.integers(0, size - 1))].append(piece)
    stats = stats_of(reader, ranks * replicas)

    error, golden = torch.atleast_1d(candidate - golden).double(), torch.atleast_1d(golden).double()
    products = torch.stack([error * error, error * golden, golden * golden])
    for axis, sums in enumerate(stats.axes, 1):
        expected = products.movedim(axis, 1).reshape(3, products.shape[axis], -1).sum(2)
        np.testing.assert_allclose(sums, expected, rtol=1e-5, atol=1e-4)
    assert (stats.uncovered_rows, stats.replica_gap) == (0, 0)


@pytest.fixture
def golden(tmp_path):
    values = random(32, 64)
    return values, handmade_golden(tmp_path, {KEY: values}, NOISE)


def judged(reader, values, rule=None):
    comparison, snapshot = Comparison(reader, rule or Rule(), "fp32", "cpu"), Snapshot()
    snapshot.add_whole(KEY, values)
    comparison.add(measured(snapshot, comparison.reader, elementwise=comparison.rule.elementwise))
    return comparison


def failed_checks(comparison):
    return {check.name for check in [*comparison.checks, *comparison.tensors[0].checks] if not check.passed}


@pytest.mark.parametrize(("share", "verdict"), [(0.9, "pass"), (1.1, "fail")])
def test_the_norm_is_held_to_its_margin(golden, share, verdict):
    values, reader = golden
    noise = random(32, 64, seed=1)
    error = noise / noise.norm() * values.norm() * NOISE * NORM_MARGIN * FP32_MARGIN * share
    assert judged(reader, values + error).verdict()[0] == verdict


def test_a_scale_shows_below_the_norms_limit(golden):
    values, reader = golden
    assert failed_checks(judged(reader, values * (1 + 5 * NOISE))) == {"scale", "pooled_scale"}


def test_one_row_shows_below_the_norms_limit(golden):
    values, reader = golden
    spoilt = values.clone()
    spoilt[7] += 30 * NOISE * random(64, seed=1)
    comparison = judged(reader, spoilt)
    assert failed_checks(comparison) == {"block"} and comparison.tensors[0].worst.where == "row 7"


def test_the_worst_replica_counts(golden):
    values, reader = golden
    stats = stats_of(reader, [[Piece(values, (0, 0))], [Piece(values * 1.5, (0, 0))]])
    assert stats.scale_error == pytest.approx(0.5) and stats.replica_gap == pytest.approx(0.5 * stats.norm)


def test_rows_that_no_rank_holds_are_counted(golden):
    values, reader = golden
    assert (
        stats_of(reader, [[Piece(values[:20], (0, 0)), Piece(values[20:25, :60], (20, 0))]]).uncovered_rows
        == 12
    )


def test_nan_fails_under_any_tolerance(golden):
    values, reader = golden
    spoilt = values.index_fill(0, torch.tensor(3), math.nan)
    for rule in (Rule(), Rule(atol=1e9), Rule(overrides=(Override("*", 1e9, ""),))):
        assert failed_checks(judged(reader, spoilt, rule)) == {"non_finite"}


def test_limits_that_would_pass_zeros_prove_nothing(golden):
    values, reader = golden
    for rule in (Rule(atol=100), Rule(overrides=(Override("*", 1e6, ""),))):
        comparison = judged(reader, values, rule)
        assert (comparison.tensors[0].status, comparison.verdict()[0]) == ("weak", "error")


@pytest.mark.parametrize("elementwise", [None, (0.0, 0.5)])
@pytest.mark.parametrize("shape", [(), (9,), (5, 7), (2, 3, 4)])
def test_tensors_that_share_calls_keep_their_own_sums(tmp_path, shape, elementwise):
    shapes = {"grad/a": shape, "grad/other": (7, 5), "grad/spoiled": shape, "grad/b": shape}
    goldens = {key: random(*shape, seed=number) for number, (key, shape) in enumerate(shapes.items())}
    errors = {key: random(*shape, seed=number) for number, (key, shape) in enumerate(shapes.items(), 9)}
    errors["grad/spoiled"] *= torch.nan
    snapshot = Snapshot()
    for key, values in goldens.items():
        snapshot.add_whole(key, values + errors[key])
    parts = FullMeasurer(handmade_golden(tmp_path, goldens, NOISE)).parts(snapshot, elementwise)

    for key, (part,) in parts.items():
        error, golden = torch.atleast_1d(errors[key], goldens[key])
        products = torch.stack([error * error, error * golden, golden * golden])
        axes = [products.movedim(axis, 1).reshape(3, n, -1).sum(2) for axis, n in enumerate(error.shape, 1)]
        np.testing.assert_allclose(part.sums, torch.cat(axes, 1), rtol=1e-4, atol=1e-5)
        if elementwise:
            assert part.violations == (~(error.abs() <= 0.5)).sum()
            assert key == "grad/spoiled" or part.largest_error == pytest.approx(
                float(error.abs().max()), 1e-5
            )


def test_thin_shards_that_wait_to_share_calls_keep_few_windows_alive():
    sums, windows, parts = SliceSums(None), [], []
    for _ in range(40):
        window = torch.empty(2**10, 2**11)  # 8 MiB
        windows.append(StorageWeakRef(window.untyped_storage()))
        parts.append(Part(0, (0, 0), (1, 4), np.zeros((3, 5))))
        sums.add(parts[-1], 0, torch.full((1, 4), 3.0), window[:1, :4].fill_(1))
        assert sum(not window.expired() for window in windows) <= 9
    sums.flush()
    assert [part.squared_error for part in parts] == [16] * 40
