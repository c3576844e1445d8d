"""Starting weights are held to the golden's draw with limits that follow from their number."""

import pytest
import torch

from gradsnap.judge.start import compare_draws, draws_of
from gradsnap.observe.instruments.start import describe_start
from gradsnap.observe.snapshot.pieces import Piece, Snapshot


def failures(own, golden):
    def boxes(values):
        return describe_start(Snapshot({"weight/w": [Piece(values, (0,))]}), {}, None).moments["w"]

    draws = draws_of({"own": boxes(own), "golden": boxes(golden)})
    return [
        check.name for check in compare_draws(draws["own"], draws["golden"], boxes(own)) if not check.passed
    ]


@pytest.mark.parametrize("count", [2, 4, 8, 15, 16, 30, 63, 64])
@pytest.mark.parametrize("kind", ["normal_", "uniform_", "exponential_"])
def test_two_draws_of_a_small_weight_agree(count, kind):
    draws = getattr(torch.empty(300, 2, count), kind)(generator=torch.Generator().manual_seed(count))
    assert not any(failures(own, golden) for own, golden in draws)


@pytest.mark.parametrize(("count", "factor"), [(16, 0), (16, 100), (50, 0), (50, 10)])
def test_a_small_weight_that_is_zero_or_far_too_wide_fails(count, factor):
    own, golden = torch.randn(2, count, generator=torch.Generator().manual_seed(0))
    assert failures(factor * own, golden) == ["spread"]


@pytest.mark.parametrize(("count", "factor"), [(4, 0), (4, 1e30), (10, 0), (10, 200), (15, 0.01)])
def test_a_tiny_weight_that_was_never_set_fails(count, factor):
    own, golden = torch.randn(2, count, generator=torch.Generator().manual_seed(0))
    assert failures(factor * own, golden) == ["spread"]


def test_a_tiny_mask_or_set_of_signs_may_be_all_alike():
    assert not failures(torch.zeros(4), torch.tensor([1.0, 0, 1, 1]))
    assert not failures(torch.ones(4), torch.tensor([1.0, -1, 1, 1]))


def two_draws(count, std=0.02):
    return std * torch.randn(2, count, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("count", "std", "strays"), [(64, 0.02, 1), (2**16, 0.02, 1), (2**22, 0.002, 4)])
def test_the_stray_values_of_trunc_normal_neither_fail_nor_hide_a_bug(count, std, strays):
    plain, strayed = two_draws(count, std)
    strayed[:strays] = -2
    assert not failures(strayed, plain) and not failures(plain, strayed)
    assert failures((1 + 20 / count**0.5) * plain, strayed) == ["spread"]


@pytest.mark.parametrize(("number", "value"), [(4, -2), (256, -2), (1, 3), (1, 1e30)])
def test_more_or_larger_ones_fail(number, value):
    own, golden = two_draws(2**16)
    own[:number] = value
    assert "spread" in failures(own, golden)
