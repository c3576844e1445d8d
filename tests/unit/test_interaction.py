"""Rows interact only if other samples change a sample's output, and not if each call does."""

import torch
from torch import nn

from gradsnap.sources.command.interaction import interacting_module


class Drifting(nn.Module):
    """One call moves its output by less than the 1% that counts, and two by more."""

    gain = 1.0

    def forward(self, x):
        self.gain *= 1.007
        return x * self.gain


def test_state_that_drifts_is_not_taken_for_rows_that_interact():
    rows = {0: torch.randn(8, 4, generator=torch.Generator().manual_seed(0))}
    drifting, normed = nn.Sequential(Drifting()), nn.Sequential(nn.BatchNorm1d(4))
    assert interacting_module(drifting, drifting, rows) is None
    assert interacting_module(normed, normed, rows) == "0 (BatchNorm1d)"
