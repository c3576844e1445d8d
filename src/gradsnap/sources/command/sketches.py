"""A command's sketched golden. Ranks send each piece's cells, and the supervisor adds them up.

Such a golden has no gradients to hand to the optimizer. So every launch, the reference too, hands it the same
random ones, each with the norm of the reference's.
"""

import math
from typing import Any

from gradsnap.golden.generator import uniform
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.observe.measure.full import FullMeasurer
from gradsnap.observe.measure.ranks import Measurement, RankSums, combine
from gradsnap.observe.measure.sketched import Cells, add_cells, sketch_stats
from gradsnap.observe.measure.sketching import Item, choose_bands, sketch_pieces
from gradsnap.observe.measure.tiling import box_of
from gradsnap.observe.snapshot.pieces import Piece

_SLAB_ELEMENTS = 2**24


def bands_of(key: str, manifest: Manifest) -> list[int] | None:
    """A weight has its gradient's, since an update's rounding is worked out band by band."""
    kind, name, _ = parse_key(key)
    if not manifest.sketched or kind not in ("weight", "grad", "update", "average"):
        return None
    return choose_bands(key_of("grad", name), manifest.parameter_shape(name))


def cells_of(key: str, piece: Piece, bands: list[int]) -> Cells:
    if parse_key(key).kind == "weight":  # to tell one rounding from other weights, however they are cut
        piece = Piece(piece.values.double(), piece.offset)
    return Cells(box_of(piece), sketch_pieces([Item(key, tuple(bands), piece)])[0])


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
    sums = add_cells(cells, {key: tensors[key].shape for key in bands}, bands)
    measurement.stats |= sketch_stats(sums, {}, reader)
    return measurement


def put_placeholders(gradients: dict[str, list[Piece]], norms: dict[str, float], manifest: Manifest) -> None:
    for key, pieces in gradients.items():
        shape = manifest.parameter_shape(parse_key(key).name)
        row, spread = math.prod(shape[1:]), norms[key] * math.sqrt(3 / math.prod(shape))
        for piece in pieces:
            rows, at = piece.values if piece.offset else piece.values[None], piece.rows[0]
            for slab in rows.split(max(1, _SLAB_ELEMENTS // row)):
                drawn = uniform(key, at * row, len(slab) * row, slab.device).view(len(slab), *shape[1:])
                slab.copy_(drawn[:, *piece.box[1:]].mul_(spread).mul_(piece.divisor))
                at += len(slab)
