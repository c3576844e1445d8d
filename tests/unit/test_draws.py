"""Starting weights are held to the golden's draw with limits that follow from their number."""

import pytest
import torch

from gradsnap.judge.start import compare_draws, draws_of
from gradsnap.observe.records import Moments


def failures(own, golden):
    def boxes(values):
        sums = (len(values), *(float(values.double().pow(power).sum()) for power in (1, 2, 3, 4)))
        return [Moments(None, sums, int((values == 0).sum()))]

    draws = draws_of({"own": boxes(own), "golden": boxes(golden)})
    return [
        check.name for check in compare_draws(draws["own"], draws["golden"], boxes(own)) if not check.passed
    ]


@pytest.mark.parametrize("count", [16, 30, 63, 64])
@pytest.mark.parametrize("kind", ["normal_", "uniform_", "exponential_"])
def test_two_draws_of_a_small_weight_agree(count, kind):
    draws = getattr(torch.empty(300, 2, count), kind)(generator=torch.Generator().manual_seed(count))
    assert not any(failures(own, golden) for own, golden in draws)


@pytest.mark.parametrize(("count", "factor"), [(16, 0), (16, 100), (50, 0), (50, 10)])
def test_a_small_weight_that_is_zero_or_far_too_wide_fails(count, factor):
    own, golden = torch.randn(2, count, generator=torch.Generator().manual_seed(0))
    assert failures(factor * own, golden) == ["spread"]
