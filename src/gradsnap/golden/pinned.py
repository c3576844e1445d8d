"""The way from a reading thread to a GPU: a pinned buffer for each thread, and a stream for copies."""

import functools
import math
import threading

import torch
from torch import Tensor


def bytes_of(values: Tensor) -> memoryview:
    return values.view(-1).view(torch.uint8).numpy().data


def use_copy_stream(device: torch.device) -> None:
    """Call once in each reading thread."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(_copy_stream(device))


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    # One for all threads: the allocator keeps a separate pool of memory for each stream.
    return torch.cuda.Stream(device)


class PinnedBuffers(threading.local):
    """One buffer for each thread. Its views are kept, since making one hands the GIL to another thread."""

    def __init__(self, least_bytes: int) -> None:
        self._least_bytes = least_bytes
        self._buffer: Tensor | None = None
        self._views: dict[tuple[torch.Size, torch.dtype], tuple[Tensor, memoryview]] = {}

    def like(self, target: Tensor) -> tuple[Tensor, memoryview]:
        """This thread's buffer in the shape and dtype of `target`, and its bytes."""
        form = (target.shape, target.dtype)
        if form not in self._views:
            size = math.prod(target.shape) * target.element_size()
            if self._buffer is None or len(self._buffer) < size:
                length = max(size, self._least_bytes)
                self._buffer = torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True)
                self._views = {}
            raw = self._buffer[:size]
            self._views[form] = (raw.view(target.dtype).view(target.shape), raw.numpy().data)
        return self._views[form]
