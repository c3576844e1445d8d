"""A command's sketched steps. Ranks send each piece's cells, and the supervisor adds them up.

Such a step has no gradients to hand to the optimizer. So every launch, the reference too, hands it the same
random ones, each with the norm of the reference's.
"""

import functools
import math
from typing import Any

import torch
import xxhash
from torch import Tensor

from gradsnap.golden.generator import uniform
from gradsnap.golden.keys import DETAILED_STEPS, key_of, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.observe.measure.full import FullMeasurer
from gradsnap.observe.measure.ranks import Measurement, RankSums, combine
from gradsnap.observe.measure.sketched import Cells, add_cells, misaligned, sketch_stats
from gradsnap.observe.measure.sketching import Item, choose_bands, sketch_pieces
from gradsnap.observe.measure.tiling import box_of
from gradsnap.observe.snapshot.pieces import Piece

_SLAB_ELEMENTS = 2**24
_PERIOD = 2 * 131_071  # twice a prime, so that no two rows of a matrix are alike


def bands_of(key: str, manifest: Manifest) -> list[int] | None:
    """A weight has its gradient's, since an update's rounding is worked out band by band."""
    kind, name, step = parse_key(key)
    if not is_sketched(step, manifest) or kind not in ("weight", "grad", "update", "average"):
        return None
    return choose_bands(key_of("grad", name), manifest.parameter_shape(name), coarse=step > DETAILED_STEPS)


def is_sketched(step: int, manifest: Manifest) -> bool:
    return manifest.sketched or step > DETAILED_STEPS


def cells_of(
    pieces: dict[str, list[Piece]], bands: dict[str, list[int]], coarse: set[str]
) -> dict[str, list[Cells]]:
    """Of the tensors that have `bands`. All in one call, which waits for a GPU only once."""
    items = []
    for key in bands:
        kind, name, _ = parse_key(key)
        # All coarse steps share their factors, which are then worked out once.
        factors = key_of(kind, name, DETAILED_STEPS + 1) if key in coarse else key
        # A weight is widened, to tell one rounding from other weights however they are cut.
        items += [Item(factors, tuple(bands[key]), piece, in_fp64=kind == "weight") for piece in pieces[key]]
    sketches = iter(sketch_pieces(items))
    return {key: [Cells(box_of(piece), next(sketches)) for piece in pieces[key]] for key in bands}


def combine_ranks(ranks: list[RankSums], reader: Reader) -> Measurement:
    """What `measure_against` would have given the ranks, from the sums and cells that each has sent."""
    tensors = reader.manifest.tensors
    bands = {key: found for rank in ranks for key in rank.parts if (found := tensors[key].bands)}
    whole = (
        rank._replace(parts={k: held for k, held in rank.parts.items() if k not in bands}) for rank in ranks
    )
    measurement = combine(whole, FullMeasurer(reader))
    cells: list[dict[str, Any]] = [
        {k: held for k, held in rank.parts.items() if k in bands} for rank in ranks
    ]
    shapes = {key: tensors[key].shape for key in bands}
    if not reader.manifest.sketched:  # the first steps have checked such a tensor whole
        measurement.not_given |= (apart := misaligned(cells, shapes))
        cells = [{key: held for key, held in rank.items() if key not in apart} for rank in cells]
    sums = add_cells(cells, shapes, bands)
    measurement.stats |= sketch_stats(sums, {}, reader)
    return measurement


def put_placeholders(
    gradients: dict[str, list[Piece]], norms: dict[str, float], manifest: Manifest, exact: bool = True
) -> None:
    """Unless `exact`, they have their norms only on average."""
    for key, pieces in gradients.items():
        shape = manifest.parameter_shape(parse_key(key).name)
        row, total = math.prod(shape[1:]), math.prod(shape)
        spread = norms[key] * math.sqrt((1 if exact else 3) / total)
        for piece in pieces:
            rows, at = piece.values if piece.offset else piece.values[None], piece.rows[0]
            for slab in rows.split(max(1, _SLAB_ELEMENTS // row)):
                span = key, at * row, len(slab) * row, slab.device
                drawn = (_in_pairs(*span, total) if exact else uniform(*span)).view(len(slab), *shape[1:])
                slab.copy_(drawn[:, *piece.box[1:]].mul(spread).mul_(piece.divisor))
                at += len(slab)


def _in_pairs(seed: str, start: int, count: int, device: torch.device, total: int) -> Tensor:
    """Random values whose squares are 1 on average in each pair. A script may take the norm before they are put in."""
    first = (start + 2 * xxhash.xxh3_64_intdigest(seed.encode())) % _PERIOD
    values = _pairs(device)
    values = (values if count <= _PERIOD else values.repeat(count // (2 * _PERIOD) + 2))[
        first : first + count
    ]
    if total % 2 and start + count == total:
        values = torch.cat([values[:-1], values[-1:].sign()])
    return values


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    """Two periods of the sequence that every tensor takes its placeholders from, each at its own place."""
    drawn = uniform("placeholders", 0, _PERIOD, "cpu").view(-1, 2)
    squares = drawn[:, :1].abs().mul_(1.5).add_(0.25)
    return torch.cat([squares, 2 - squares], 1).sqrt_().copysign_(drawn).flatten().repeat(2).to(device)
