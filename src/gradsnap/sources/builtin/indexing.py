"""The `SampleIndex` of one of our own micro-batches, from the positions that it carries."""

from torch import Tensor

from gradsnap.golden.keys import key_of
from gradsnap.observe.records import MicroBatch
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.layout import RowLayout
from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.registry import backend_named


def index_of(batch: Batch, layout: RowLayout, context: Context) -> SampleIndex:
    positions = batch["positions"]
    shape = tuple(positions.shape[: layout.leading_axes(positions.ndim)])
    in_order = bool(context.task.tokens and backend_named(context.run.backend).attention)
    return SampleIndex(shape, layout.stored_rows(positions), _micro_batch(positions, context), in_order)


def _micro_batch(positions: Tensor, context: Context) -> MicroBatch | None:
    """None if it is all filler, or if the golden is good for any split."""
    manifest, padded = context.reader.manifest, context.run.layout == "padded"
    if not (manifest.task.rows_interact or manifest.task.sees_padding):
        return None
    numbers = set((positions[..., 0] if positions.ndim > 1 else positions).flatten().tolist())
    if not (samples := tuple(sorted(numbers - {-1}))):
        return None
    width = manifest.tensors[key_of("batch", "input_ids")].shape[1] if context.task.tokens else None
    other_width = width is not None and (not padded or positions.shape[1] != width)
    return MicroBatch(
        len(samples), samples, other_width, trimmed=padded, has_filler=not padded and -1 in numbers
    )
