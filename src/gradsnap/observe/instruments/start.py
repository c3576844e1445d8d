"""Describe a script's starting values, so that they can be judged before the golden's replace them."""

import math

import torch
from torch import Tensor

from gradsnap.frameworks.dtensor import to_local
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.reader import Reader
from gradsnap.observe.measure.tiling import box_of
from gradsnap.observe.records import Moments, StartRecord
from gradsnap.observe.snapshot.pieces import Piece, Snapshot

_SLAB_ELEMENTS = 2**24
# A table that a model works out, such as one of sines, may come out this differently on another device.
_COMPUTED = 2.0**-12


def describe_start(weights: Snapshot, buffers: dict[str, Tensor], reader: Reader | None) -> StartRecord:
    start = StartRecord({})
    for key, pieces in weights.pieces.items():
        if parse_key(key).kind == "weight":
            start.moments[parse_key(key).name] = list(map(_moments, pieces))
    for name, buffer in buffers.items():
        if reader is not None and name in reader.manifest.buffers:
            own, golden = to_local(buffer).cpu(), reader.tensor(key_of("buffer", name))
            if own.shape == golden.shape and (error := _relative_error(own, golden)):
                start.other_buffers[name] = error
    return start


def _moments(piece: Piece) -> Moments:
    sums = piece.values.new_zeros(5, dtype=torch.float64)
    for slab in piece.values.reshape(-1).split(_SLAB_ELEMENTS):
        wide = slab.double()
        squares = wide * wide
        sums += torch.stack([wide.sum(), squares.sum(), squares @ wide, squares @ squares, (wide == 0).sum()])
    *powers, zeros = sums.tolist()
    return Moments(box_of(piece), (piece.values.numel(), *powers), int(zeros))


def _relative_error(own: Tensor, golden: Tensor) -> float:
    """Zero if it is only rounding. Masks may hold infinities, and the lowest number of any dtype."""
    roundings = [torch.finfo(values.dtype).eps for values in (own, golden) if values.is_floating_point()]
    largest = min(
        (torch.finfo(v.dtype).max for v in (own, golden) if v.is_floating_point()), default=math.inf
    )
    own, golden = (values.double().nan_to_num(0.0).clamp(-largest, largest) for values in (own, golden))
    # Each element counts in proportion, so that a mask's huge values hide no others.
    sizes = golden.abs().clamp(min=float(golden.abs().clamp(max=1).square().mean().sqrt()) or 1.0)
    error = float(((own - golden) / sizes).square().mean().sqrt())
    return error if error > (max(_COMPUTED, *roundings) if roundings else 0.0) else 0.0
