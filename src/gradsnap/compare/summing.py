"""The arithmetic of a comparison, window by window, on the candidate's device.

Each torch call, even for a view, hands the GIL to a reading thread and waits to get it back. On a GPU
that wait sets the pace, so a window takes as few calls as it can.
"""

import numpy as np
import torch
from torch import Tensor

from gradsnap.compare.statistics import Part

_CPU_CACHE_ELEMENTS = 2**18
_MOST_WAITING_SUMS = 2**20


class SliceSums:
    """Adds windows' sums to their parts. They leave the device in batches, so call `flush` at the end."""

    def __init__(self, elementwise: tuple[float, float] | None) -> None:
        self._elementwise = elementwise
        self._windows: list[tuple[Part, int, torch.Size]] = []  # with the first row and the shape
        # For each window, columns as in a Part, and then one for the elementwise rule, if there is one.
        self._sums: list[Tensor] = []
        self._waiting = 0
        # Norms and biases, which are many and short, wait to share one set of calls.
        self._vectors: list[tuple[Part, int, Tensor, Tensor]] = []
        self._scratch = torch.empty(0, device="cpu")
        self._views: dict[torch.Size, tuple[Tensor, ...]] = {}

    def add(self, part: Part, first_row: int, candidate: Tensor, golden: Tensor) -> None:
        rows = max(1, _CPU_CACHE_ELEMENTS * len(golden) // golden.numel())
        if golden.is_cuda or rows >= len(golden):
            self._add(part, first_row, candidate, golden)
        else:
            for at in range(0, len(golden), rows):
                self._add(part, first_row + at, candidate[at : at + rows], golden[at : at + rows])

    def _add(self, part: Part, first_row: int, candidate: Tensor, golden: Tensor) -> None:
        if golden.ndim == 1 and golden.dtype == torch.float32 and self._elementwise is None:
            self._vectors.append((part, first_row, candidate, golden))
        else:
            self._sums += self._sums_of(candidate, golden)
            self._windows.append((part, first_row, golden.shape))
        self._waiting += sum(golden.shape)
        if self._waiting > _MOST_WAITING_SUMS:
            self.flush()

    def _sums_of(self, candidate: Tensor, golden: Tensor) -> list[Tensor]:
        products, error, cross, square = self._products(golden)
        torch.sub(candidate, golden, out=error)
        extra = []
        if self._elementwise is not None:
            size = error.abs()
            outside = ~(size <= self._elementwise[1] + self._elementwise[0] * golden.abs())
            extra = [torch.stack([outside.sum().to(size.dtype), size.max(), size.max()])[:, None]]
        torch.mul(error, golden, out=cross)
        torch.mul(golden, golden, out=square)
        error.square_()
        axes = range(1, products.ndim)
        if len(axes) == 1:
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
        if self._vectors:
            _, _, candidates, goldens = zip(*self._vectors, strict=True)
            self._sums += self._sums_of(torch.cat(candidates), torch.cat(goldens))
            self._windows += [(part, first_row, golden.shape) for part, first_row, _, golden in self._vectors]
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
        self._windows, self._sums, self._vectors, self._waiting = [], [], [], 0
