"""A command's sketched golden. Ranks send each piece's cells, and the supervisor adds them up.

Such a golden has no gradients to hand to the optimizer. So every launch, the truth too, hands it the same
random ones, each with the norm of the reference's.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from gradsnap.errors import CouldNotRun
from gradsnap.golden.generator import uniform
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.observe.measure.full import FullMeasurer
from gradsnap.observe.measure.ranks import Measurement, RankSums, combine
from gradsnap.observe.measure.sketched import outline, stats_of
from gradsnap.observe.measure.sketching import Item, cells_under, choose_bands, sketch_pieces
from gradsnap.observe.measure.statistics import Box, Floats, Stats, uncovered_rows
from gradsnap.observe.measure.tiling import box_of
from gradsnap.observe.snapshot.pieces import Piece

_SLAB_ELEMENTS = 2**24


class Cells(NamedTuple):
    """One piece's share of a sketch."""

    box: Box
    values: Floats
    norm: float = 0.0  # of the piece itself, in the truth
    rough_norm: float = 0.0  # the same, summed in fp32


def bands_of(key: str, manifest: Manifest) -> list[int] | None:
    """A weight has its gradient's, since an update's rounding is worked out band by band."""
    kind, name, _ = parse_key(key)
    if not manifest.sketched or kind not in ("weight", "grad", "update"):
        return None
    return choose_bands(key_of("grad", name), manifest.parameter_shape(name))


def cells_of(key: str, piece: Piece, bands: list[int]) -> Cells:
    if parse_key(key).kind == "weight":  # to tell one rounding from other weights, however they are cut
        piece = Piece(piece.values.double(), piece.offset)
    return Cells(box_of(piece), sketch_pieces([Item(key, tuple(bands), piece)])[0])


def added(held: Iterable[Cells], bands: list[int], shape: Iterable[int]) -> Floats:
    total = np.zeros([-(-size // width) for size, width in zip(shape, bands, strict=True)])
    for cells in held:
        total[cells_under(tuple(bands), *cells.box)] += cells.values
    return total


def combine_ranks(ranks: Iterable[RankSums], reader: Reader) -> Measurement:
    """As `combine`, in whatever form the golden stores each tensor."""
    tensors, whole = reader.manifest.tensors, []
    sketched: dict[str, dict[Box, list[tuple[int, Cells]]]] = {}
    for rank, sums in enumerate(ranks):
        whole.append(
            sums._replace(parts={key: held for key, held in sums.parts.items() if not tensors[key].bands})
        )
        for key in (key for key in sums.parts if tensors[key].bands):
            pieces: list[Any] = sums.parts[key]
            for cells in pieces:
                sketched.setdefault(key, {}).setdefault(cells.box, []).append((rank, cells))
    measurement = combine(whole, FullMeasurer(reader))
    measurement.stats |= {key: _stats(key, boxes, reader) for key, boxes in sketched.items()}
    return measurement


@np.errstate(invalid="ignore", over="ignore")
def _stats(key: str, boxes: dict[Box, list[tuple[int, Cells]]], reader: Reader) -> Stats:
    """Of each box's replicas, the worst counts."""
    entry, golden = reader.manifest.tensors[key], reader.stored(key).double().numpy()
    shape, bands = tuple(entry.shape), entry.bands or []
    uncovered = uncovered_rows(shape, tuple(boxes))
    if not uncovered and sum(math.prod(size) for _, size in boxes) > math.prod(shape):
        raise CouldNotRun(
            f"The ranks hold parts of {key} that overlap, so their sketches do not add. Record without --sketch."
        )
    error, counted, gaps = added((held[0][1] for held in boxes.values()), bands, shape) - golden, [], []
    for box, held in boxes.items():
        changes, own = (
            [cells.values - held[0][1].values for _, cells in held],
            error[cells_under(tuple(bands), *box)],
        )
        counted.append(held[int(np.argmax([np.linalg.norm(own + change) for change in changes]))])
        gaps.append(max(np.linalg.norm(change) for change in changes))
    stats = stats_of(added((cells for _, cells in counted), bands, shape), golden, shape, tuple(bands))
    stats.uncovered_rows, stats.replica_gap = uncovered, math.hypot(*gaps) if stats.finite else 0.0
    stats.parts = [outline(stats, cells.box, rank) for rank, cells in counted]
    return stats


def put_stand_ins(gradients: dict[str, list[Piece]], norms: dict[str, float], manifest: Manifest) -> None:
    for key, pieces in gradients.items():
        shape = manifest.parameter_shape(parse_key(key).name)
        row, spread = math.prod(shape[1:]), norms[key] * math.sqrt(3 / math.prod(shape))
        for piece in pieces:
            rows, at = piece.values if piece.offset else piece.values[None], piece.rows[0]
            for slab in rows.split(max(1, _SLAB_ELEMENTS // row)):
                drawn = uniform(key, at * row, len(slab) * row, slab.device).view(len(slab), *shape[1:])
                slab.copy_(drawn[:, *piece.box[1:]].mul_(spread).mul_(piece.divisor))
                at += len(slab)


def with_norms(cells: Cells, piece: Piece) -> Cells:
    values = piece.unscaled()
    return cells._replace(norm=float(values.norm(dtype=torch.float64)), rough_norm=float(values.norm()))
