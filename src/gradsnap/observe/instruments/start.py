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
# In torch 2.11, `trunc_normal_` turns its generator's lowest number into its bound, which is 2 by default.
_STRAY_RATE, _LARGEST_STRAY = 2.0**-24, 2.0
_FAR_OUT = 10  # times the other values' root mean square


def describe_start(weights: Snapshot, buffers: dict[str, Tensor], reader: Reader | None) -> StartRecord:
    start = StartRecord({})
    for key, pieces in weights.pieces.items():
        if parse_key(key).kind == "weight":
            start.moments[parse_key(key).name] = list(map(_moments, pieces))
    for name, buffer in buffers.items():
        if reader is None or name not in reader.manifest.buffers:
            continue
        own, golden = to_local(buffer).cpu(), reader.tensor(key_of("buffer", name))
        if own.shape != golden.shape:
            continue
        start.buffer_errors[name] = _relative_error(own, golden)
        if start.buffer_errors[name]:
            origin = (0,) * own.ndim
            start.other_buffers[name] = _moments(Piece(own, origin)), _moments(Piece(golden, origin))
    return start


def _moments(piece: Piece) -> Moments:
    """Of all its values but the strays, one of which would change the spread far more than chance does."""
    count, largest = piece.values.numel(), list[float]()
    expected = count * _STRAY_RATE
    most = 3 + int(2 * expected + 10 * math.sqrt(expected))  # that chance gives, as a billion to one
    sums = piece.values.new_zeros(5, dtype=torch.float64)
    for slab in piece.values.reshape(-1).split(_SLAB_ELEMENTS):
        wide = slab.double()
        squares = wide * wide
        sums += torch.stack([wide.sum(), squares.sum(), squares @ wide, squares @ squares, (wide == 0).sum()])
        largest += wide[squares.topk(min(most + 1, len(wide))).indices].tolist()
    *powers, zeros = sums.tolist()
    strays = _strays(sorted(largest, key=abs)[-most - 1 :], count, powers[1])
    kept = (total - sum(stray**power for stray in strays) for power, total in enumerate([count, *powers]))
    return Moments(box_of(piece), tuple(kept), int(zeros))


def _strays(largest: list[float], count: int, squares: float) -> list[float]:
    """Those of the `largest` values that lie far outside the others. If all do, they are too many to be strays."""
    others = squares - sum(value * value for value in largest)
    if count < 4 * len(largest) or not others > 1e-9 * squares:  # the others are few, or all zero
        return []
    far = [value for value in largest if value * value > _FAR_OUT**2 * others / (count - len(largest))]
    return [value for value in far if abs(value) <= _LARGEST_STRAY] if len(far) < len(largest) else []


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
