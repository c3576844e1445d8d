"""The arithmetic of a comparison, window by window, on the candidate's device.

Each torch call, even for a view, hands the GIL to a reading thread and waits to get it back. On a GPU
that wait sets the pace, so a window takes as few calls as it can, and small ones of one shape share theirs.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradsnap.observe.measure.statistics import Part

_CPU_CACHE_ELEMENTS = 2**18
_GPU_STACK_ELEMENTS = 2**23
_MOST_HELD_BYTES = 64 * 2**20
_MOST_WAITING_SUMS = 2**18


class _Overlap(NamedTuple):
    part: Part
    first_row: int
    candidate: Tensor
    golden: Tensor


class SliceSums:
    """Adds windows' sums to their parts. They leave the device in batches, so call `flush` at the end."""

    def __init__(self, elementwise: tuple[float, float] | None) -> None:
        self._elementwise = elementwise
        self._windows: list[tuple[Part, int, torch.Size]] = []  # with the first row and the shape
        # For each window, columns as in a Part, and then one for the elementwise rule, if there is one.
        self._sums: list[Tensor] = []
        self._waiting = 0
        self._alike: dict[tuple[torch.Size, torch.dtype], list[_Overlap]] = {}  # not yet summed
        self._held_bytes = 0
        self._scratch = torch.empty(0, device="cpu")
        self._views: dict[torch.Size, tuple[Tensor, ...]] = {}

    def add(self, part: Part, first_row: int, candidate: Tensor, golden: Tensor) -> None:
        rows = max(1, _CPU_CACHE_ELEMENTS * len(golden) // golden.numel())
        if golden.is_cuda or rows >= len(golden):
            self._add(_Overlap(part, first_row, candidate, golden))
        else:
            for at in range(0, len(golden), rows):
                self._add(_Overlap(part, first_row + at, candidate[at : at + rows], golden[at : at + rows]))

    def _add(self, overlap: _Overlap) -> None:
        golden = overlap.golden
        form = (golden.shape, golden.dtype)
        self._alike.setdefault(form, []).append(overlap)
        self._held_bytes += _bytes_under(golden)
        self._waiting += sum(golden.shape)
        room = _GPU_STACK_ELEMENTS if golden.is_cuda else _CPU_CACHE_ELEMENTS
        if (len(self._alike[form]) + 1) * golden.numel() > room:
            self._sum(form)
        while self._held_bytes > _MOST_HELD_BYTES:
            self._sum(next(iter(self._alike)))
        if self._waiting > _MOST_WAITING_SUMS:
            self.flush()

    def _sum(self, form: tuple[torch.Size, torch.dtype]) -> None:
        alike, shape = self._alike.pop(form), form[0]
        _, _, candidates, goldens = zip(*alike, strict=True)
        if len(alike) == 1:
            self._sums += self._sums_of(candidates[0], goldens[0], len(shape))
        else:
            sums = self._sums_of(torch.stack(candidates), torch.stack(goldens), len(shape))
            self._sums.append(torch.cat(sums, -1).flatten(1))
        self._windows += [(each.part, each.first_row, shape) for each in alike]
        self._held_bytes -= sum(map(_bytes_under, goldens))

    def _sums_of(self, candidate: Tensor, golden: Tensor, ndim: int) -> list[Tensor]:
        """For each of the last `ndim` axes. One before them counts the windows of a stack."""
        products, error, cross, square = self._products(golden)
        torch.sub(candidate, golden, out=error)
        axes, extra = list(range(-ndim, 0)), []
        if self._elementwise is not None:
            size = error.abs()
            outside = ~(size <= self._elementwise[1] + self._elementwise[0] * golden.abs())
            largest = size.amax(axes)
            extra = [torch.stack([outside.sum(axes).to(size.dtype), largest, largest])[..., None]]
        torch.mul(error, golden, out=cross)
        torch.mul(golden, golden, out=square)
        error.square_()
        if ndim == 1:
            return [products.clone(), *extra]
        return [*(products.sum([other for other in axes if other != axis]) for axis in axes), *extra]

    def _products(self, like: Tensor) -> tuple[Tensor, ...]:
        """Room for three products, whole and one by one. Reused, since fresh pages cost a CPU more than the sums."""
        scratch, size = self._scratch, 3 * like.numel()
        if scratch.numel() < size or (scratch.dtype, scratch.device) != (like.dtype, like.device):
            self._scratch, self._views = like.new_empty(size), {}
        if like.shape not in self._views:
            products = self._scratch[:size].view(3, *like.shape)
            self._views[like.shape] = (products, *products.unbind())
        return self._views[like.shape]

    @np.errstate(invalid="ignore")
    def flush(self) -> None:
        for form in list(self._alike):
            self._sum(form)
        if not self._windows:
            return
        flat, cursor = torch.cat(self._sums, 1).cpu().numpy(), 0
        for part, first_row, shape in self._windows:
            sums = flat[:, cursor : cursor + sum(shape)]
            part.sums[:, first_row : first_row + shape[0]] = sums[:, : shape[0]]
            part.sums[:, part.shape[0] :] += sums[:, shape[0] :]
            cursor += sum(shape)
            if self._elementwise is not None:
                part.violations += int(flat[0, cursor])
                part.largest_error = max(part.largest_error, float(flat[1, cursor]))
                cursor += 1
        self._windows, self._sums, self._waiting = [], [], 0


def _bytes_under(view: Tensor) -> int:
    """A thin shard's view keeps its whole window alive."""
    return view.untyped_storage().nbytes()
