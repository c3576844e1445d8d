"""Where a packed row's documents start, in all the forms that transformers' flattening collator has."""

import contextlib
import inspect
from collections.abc import Iterator

import torch
from torch import nn

from gradsnap.errors import Unavailable
from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.tasks.layouts import Shapes


def boundaries(batch: Batch) -> Batch:
    """`batch` is one packed row, whose `position_ids` still count from 0."""
    starts = batch["position_ids"] == 0
    sequence = starts.cumsum(1) - 1
    lengths = sequence[0].bincount()
    offsets, longest = nn.functional.pad(lengths.cumsum(0), (1, 0)).to(torch.int32), int(lengths.max())
    by_side = {"cu_seq_lens": offsets, "max_length": longest}
    both = {f"{name}_{side}": value for name, value in by_side.items() for side in "qk"}
    return both | {"seq_idx": sequence.to(torch.int32)}


def offer_boundaries(models: list[nn.Module], context: Context) -> None:
    """`models` are the reference, and what each backend and strategy made of it. All must take a keyword."""
    if context.run.layout != "packed":
        return
    signatures = (inspect.signature(model.forward).parameters for model in models)
    closed = [
        names
        for names in signatures
        if "input_ids" in names and all(each.kind is not each.VAR_KEYWORD for each in names.values())
    ]

    def add(batch: Batch) -> Batch:
        found = boundaries(batch).items()
        return batch | {name: value for name, value in found if all(name in names for names in closed)}

    context.shared(Shapes).prepare.insert(0, add)  # before a row is cut among ranks
    context.hooks.around_forward.append(_explain_missing_kernel)


@contextlib.contextmanager
def _explain_missing_kernel() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "packed sequences" not in str(error):
            raise
        raise Unavailable(
            f"transformers refuses packed rows for this model here: {error} Run it on a GPU with that package, "
            "or use --layout padded."
        ) from None
