"""A batch as a flat table of tensors: how to outline one, cut it into samples, and join samples again."""

import itertools
import statistics
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gradsnap.observe.calls import IGNORE, is_dense, main_input, map_leaves
from gradsnap.observe.contents import first_and_alike

Leaves = dict[str, Tensor]  # by their paths. The first has a row for each sample


class CannotFeed(Exception):
    """Its text completes "The golden's samples cannot be put in, because"."""


class Form(NamedTuple):
    kind: str  # `float`, or any other dtype's name
    shape: tuple[int, ...]


class Shuffle(NamedTuple):
    """How a `DistributedSampler` orders a data set, before it takes one replica's share."""

    replicas: int
    samples: int
    seed: int  # with the epoch added


class Outline(NamedTuple):
    """What the supervisor must know of a batch, to judge it and to deal another in its place."""

    place: tuple[int, int]  # a loader's pass or a step, and the batch's number in that
    forms: dict[str, Form]
    digests: list[int]  # of each row
    numbers: dict[str, float]  # the scalars in it
    counts: dict[str, int]  # that such a scalar might be
    shuffle: Shuffle | None = None
    images: tuple[int, ...] = ()  # a digest of each row of those that are beside its main input


def leaves_of(batch: Any) -> tuple[Leaves, dict[str, float]]:
    """Its tensors, with the main input first, and its scalars."""
    leaves, numbers = Leaves(), dict[str, float]()

    def keep(path: str, value: Any) -> Any:
        values = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        if not isinstance(values, Tensor):
            numbers[path] = float(values)
        elif is_dense(values):
            if values.ndim:
                leaves[path] = values.detach()
            elif not values.is_complex():
                numbers[path] = float(values.detach())
        return value

    map_leaves(batch, keep)
    if not (filled := {path: values for path, values in leaves.items() if values.numel()}):
        return {}, numbers
    return {path: leaves[path] for path in (main_input(filled), *leaves)}, numbers


def with_leaves(batch: Any, leaves: Leaves, numbers: dict[str, float]) -> Any:
    """`batch` with these in place of its own, each in its own's type and on its device."""

    def change(path: str, own: Any) -> Any:
        if path in numbers:
            return own.new_tensor(numbers[path]) if isinstance(own, Tensor) else type(own)(numbers[path])
        if path not in leaves:
            return own
        if isinstance(own, np.ndarray):
            return leaves[path].numpy().astype(own.dtype)
        return leaves[path].to(own, copy=True)

    return map_leaves(batch, change)


def form_of(dtype: str, shape: Any) -> Form:
    """One run may cast its floats, and another may not."""
    return Form("float" if "float" in dtype else dtype.removeprefix("torch."), tuple(shape))


def outline_of(place: tuple[int, int], leaves: Leaves, numbers: dict[str, float]) -> Outline:
    forms = {path: form_of(str(values.dtype), values.shape) for path, values in leaves.items()}
    return Outline(place, forms, digests_of(leaves), numbers, counts_of(leaves) if numbers else {})


def digests_of(leaves: Leaves) -> list[int]:
    hashes = [xxhash.xxh3_64() for _ in range(len(next(iter(leaves.values()))))]
    for values in (values for values in leaves.values() if len(values) == len(hashes) and values.numel()):
        rows = values.cpu().contiguous().view(torch.uint8).view(len(hashes), -1).numpy()
        for digest, row in zip(hashes, rows, strict=True):
            digest.update(row)
    return [digest.intdigest() for digest in hashes]


def image_digests(leaves: Leaves) -> tuple[int, ...]:
    """Of the images or features beside the main input. A loader may augment those at random, unlike labels."""
    main = first_and_alike(leaves)
    others = {path: values for path, values in leaves.items() if path not in main and "mask" not in path}
    images = {
        path: values for path, values in others.items() if values.is_floating_point() and values.ndim > 2
    }
    return tuple(digests_of(images)) if images else ()


def counts_of(leaves: Leaves) -> dict[str, int]:
    """All add up over batches but the longest."""
    first, lengths = next(iter(leaves.values())), packed_lengths(leaves)
    counts = {"samples": len(lengths or first), "longest": max(lengths or first.shape[1:2] or [0])}
    for path, values in leaves.items():
        if _is_boundaries(values):
            counts[f"{path}, longest"] = int(values.diff().max())
        counts[f"{path}, all"] = values.numel()
        counts[f"{path}, not 0"] = int(values.count_nonzero())
        if not values.is_floating_point() and values.dtype.is_signed:
            counts[f"{path}, targets"] = int((values != IGNORE).sum())
            counts[f"{path}, shifted targets"] = int((values[..., 1:] != IGNORE).sum())
    return counts


def _is_boundaries(values: Tensor) -> bool:
    """As `cu_seqlens` is."""
    if values.ndim != 1 or values.dtype not in (torch.int32, torch.int64) or len(values) < 2:
        return False
    return bool(values[0] == 0 and (values.diff() >= 0).all())


def packed_lengths(leaves: Leaves) -> list[int] | None:
    """Of the samples in a batch that has them end to end in one row, if it says where they begin."""
    first = next(iter(leaves.values()))
    if first.is_floating_point() or first.numel() != first.shape[-1]:
        return None
    for values in leaves.values():
        if values.shape != first.shape and _is_boundaries(values) and values[-1] == first.numel():
            return values.diff().tolist()
    for path, values in leaves.items():
        if path.endswith("position_ids") and values.shape == first.shape:
            starts = (values.flatten()[1:] == values.flatten()[0]).nonzero().flatten() + 1
            return [stop - start for start, stop in itertools.pairwise([0, *starts.tolist(), first.numel()])]
    return None


def join_rows(parts: list[tuple[Leaves, list[int]]]) -> Leaves:
    """One batch of these rows of these batches. A tensor with no row for each sample must be the same in all."""
    first, joined = parts[0][0], Leaves()
    for path, values in first.items():
        columns = [batch[path] for batch, _ in parts]
        if all(len(batch[path]) == len(next(iter(batch.values()))) for batch, _ in parts):
            rows = [column[own] for column, (_, own) in zip(columns, parts, strict=True)]
            same_width = len({values.shape[1:] for values in rows}) == 1
            joined[path] = torch.cat(rows) if same_width else _padded(path, rows, [b for b, _ in parts])
        elif all(torch.equal(column, values) for column in columns):
            joined[path] = values
        else:
            raise CannotFeed(f"'{path}' has no row for each sample. Give both commands one micro-batch size")
    return joined


def _padded(path: str, chunks: list[Tensor], batches: list[Leaves]) -> Tensor:
    """Rows of batches that were each padded to its own longest, padded further in the same way."""

    def holds_labels(name: str) -> bool:
        return "label" in name or any(
            batch[name].dtype.is_signed and IGNORE in batch[name] for batch in batches
        )

    if not any("mask" in name or holds_labels(name) for name in batches[0]) or chunks[0].ndim != 2:
        raise CannotFeed(
            f"the reference's batches of '{path}' have several widths. Record with one micro-batch"
        )
    masks = (values for batch in batches for name, values in batch.items() if name.endswith("attention_mask"))
    on_left = any(mask.ndim == 2 and not mask[:, 0].all() for mask in masks)
    ends = (row[:2] if on_left else row[-2:] for batch in batches for row in batch[path])
    filler = statistics.mode([end[0].item() for end in ends if end[0] == end[-1]] or [0])
    if "mask" in path:
        filler = 0
    elif holds_labels(path):
        filler = IGNORE
    rows = [row for chunk in chunks for row in chunk]
    return pad_sequence(rows, True, filler, "left" if on_left else "right")


def join_packed(parts: list[tuple[Leaves, list[int]]]) -> Leaves:
    """One pack of these samples of these packs."""
    pieces: dict[str, list[Tensor]] = {path: [] for path in parts[0][0]}
    boundaries, numbering = set[str](), set(pieces)
    for batch, own in parts:
        lengths = packed_lengths(batch)
        assert lengths is not None
        for path, values in batch.items():
            if values.shape[-1] == sum(lengths):
                each = values.split(lengths, -1)
            elif _is_boundaries(values) and len(values) == len(lengths) + 1:
                boundaries.add(path)
                each = values.diff().split(1)
            else:
                raise CannotFeed(f"'{path}' cannot be cut into the samples of its pack")
            if path in boundaries or not all((tokens == n).all() for n, tokens in enumerate(each)):
                numbering.discard(path)
            pieces[path] += [each[number] for number in own]
    for path in numbering:  # it gives each token its sample's number
        pieces[path] = [torch.full_like(tokens, number) for number, tokens in enumerate(pieces[path])]
    joined = {path: torch.cat(each, -1) for path, each in pieces.items()}
    return joined | {path: torch.nn.functional.pad(joined[path].cumsum(0), (1, 0)) for path in boundaries}
