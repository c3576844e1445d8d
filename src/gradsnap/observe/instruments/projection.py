"""Fixed random mixtures, which keep a vector's length on average."""

import functools

import torch
from torch import Tensor

from gradsnap.observe.snapshot.pieces import wide_dtype

SKETCH_WIDTH = 4


def project(values: Tensor, width: int) -> Tensor:
    """Reduce the last dimension to `width` fixed mixtures of it."""
    dtype = wide_dtype(values)
    with torch.autocast(values.device.type, enabled=False):
        return values.detach().to(dtype) @ signs(values.shape[-1], width, values.device, dtype)


@functools.cache
def signs(features: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return signs_at(torch.arange(features, device="cpu"), width).to(device, dtype)


def signs_at(places: Tensor, width: int) -> Tensor:
    """A row of signs for each place. Integer arithmetic, so that every release and device gets the same."""
    prime = 2_147_483_647
    numbers = (places[:, None] * width + torch.arange(1, width + 1, device="cpu")) * 48_271 % prime
    return (numbers * numbers % prime * numbers % prime) % 2 * 2 - 1


def factors(axis: int, first: int, count: int, device: torch.device) -> Tensor:
    """For each place on an axis from `first` on, a fixed float64 of either sign and of a size near 1."""
    prime = 2_147_483_647
    numbers = (torch.arange(first, first + count, device=device) + 1 + 7919 * axis) * 48_271 % prime
    drawn = numbers * numbers % prime * numbers % prime
    return (0.5 + drawn.double() / prime) * (drawn % 2 * 2 - 1)
