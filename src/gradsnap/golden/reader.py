"""Read a golden's tensors, or only some of their rows, with every byte checked."""

import functools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsnap.golden.manifest import Manifest
from gradsnap.golden.shards import read_rows

WINDOW_BYTES = 32 * 2**20
# A window is read, checked and copied in stages that fit the CPU's cache.
STAGE_BYTES = 8 * 2**20
MAX_READ_THREADS = 15
# Below this, a hand-over to a thread costs more than the read.
_THREAD_THRESHOLD_BYTES = 2**20
_CACHE_BYTES = 128 * 2**20


class Window(NamedTuple):
    """A run of whole chunks of one tensor."""

    key: str
    start: int
    stop: int


class Reader:
    def __init__(self, folder: Path, manifest: Manifest, linked_folder: Path | None = None) -> None:
        self.folder = folder
        self.manifest = manifest
        self.linked_folder = linked_folder or folder
        # A golden small enough stays in memory, so a matrix reads it once.
        self._cache: dict[Window, Tensor] = {}
        self._caches = sum(file.size for file in manifest.files.values()) <= _CACHE_BYTES

    def tensor(self, key: str) -> Tensor:
        """The whole tensor, as the caller's own copy."""
        entry = self.manifest.tensors[key]
        values = self._read(Window(key, 0, entry.rows)).reshape(entry.shape)
        return values.clone() if self._caches else values

    def windows(self, key: str, spans: Iterable[tuple[int, int]]) -> list[Window]:
        """The fewest windows that hold the rows in `spans`."""
        entry = self.manifest.tensors[key]
        rows = entry.chunk_rows
        chunks = {chunk for start, stop in spans for chunk in range(start // rows, -(-stop // rows))}
        found: list[Window] = []
        for chunk in sorted(chunks):
            start, stop = chunk * rows, min((chunk + 1) * rows, entry.rows)
            if (
                found
                and found[-1].stop == start
                and (stop - found[-1].start) * entry.row_bytes <= WINDOW_BYTES
            ):
                start = found.pop().start
            found.append(Window(key, start, stop))
        return found

    def stream(self, windows: list[Window], device: torch.device) -> Iterator[tuple[Window, Tensor]]:
        """Yield each window on `device`, while threads read, check and copy the next few.

        A scalar comes as one row. Callers must not change what they are given.
        """
        threads = max(1, min(MAX_READ_THREADS, (os.cpu_count() or 1) - 1))
        pending: deque[tuple[Window, Future[Tensor] | None]] = deque()

        def take() -> tuple[Window, Tensor]:
            window, future = pending.popleft()
            if future is None:
                return window, self._read(window).to(device, non_blocking=True)
            values = future.result()
            if values.is_cuda:
                values.record_stream(torch.cuda.current_stream(device))
            return window, values

        with ThreadPoolExecutor(threads) as pool:
            for window in windows:
                size = (window.stop - window.start) * self.manifest.tensors[window.key].row_bytes
                threaded = size >= _THREAD_THRESHOLD_BYTES and window not in self._cache
                pending.append((window, pool.submit(self._fetch, window, device) if threaded else None))
                if len(pending) > threads + 2:
                    yield take()
            while pending:
                yield take()

    def _fetch(self, window: Window, device: torch.device) -> Tensor:
        if device.type != "cuda" or self._caches:
            return self._read(window).to(device)
        torch.cuda.set_device(device)
        stages = self._stages(window)
        pinned = self._empty(stages[0], device="cpu", pin_memory=True)
        buffer, row_bytes = bytes_of(pinned), self.manifest.tensors[window.key].row_bytes
        with torch.cuda.stream(_copy_stream(device)):
            values = self._empty(window, device=device)
            for stage, target in zip(stages, values.split(len(pinned)), strict=True):
                self._fill(stage, buffer[: len(target) * row_bytes])
                # A blocking copy: it frees the pinned buffer for the next stage.
                target.copy_(pinned if len(target) == len(pinned) else pinned[: len(target)])
        return values

    def _read(self, window: Window) -> Tensor:
        if window in self._cache:
            return self._cache[window]
        values = self._empty(window, device="cpu")
        if values.numel():
            stages = self._stages(window)
            for stage, target in zip(stages, values.split(stages[0].stop - window.start), strict=True):
                self._fill(stage, bytes_of(target))
        if self._caches:
            self._cache[window] = values
        return values

    def _stages(self, window: Window) -> list[Window]:
        entry = self.manifest.tensors[window.key]
        rows = entry.chunk_rows * max(1, STAGE_BYTES // (entry.chunk_rows * entry.row_bytes))
        return [
            Window(window.key, start, min(start + rows, window.stop))
            for start in range(window.start, window.stop, rows)
        ]

    def _empty(self, window: Window, **placement: Any) -> Tensor:
        entry = self.manifest.tensors[window.key]
        shape = (window.stop - window.start, *entry.shape[1:])
        return torch.empty(shape, dtype=getattr(torch, entry.dtype), **placement)

    def _fill(self, window: Window, buffer: memoryview) -> None:
        entry = self.manifest.tensors[window.key]
        folder = self.linked_folder if self.manifest.files[entry.file].linked else self.folder
        read_rows(folder / entry.file, window.key, entry, window.start, buffer)


def bytes_of(values: Tensor) -> memoryview:
    return values.view(-1).view(torch.uint8).numpy().data


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    # One for all threads: the allocator keeps a separate pool of memory for each stream.
    return torch.cuda.Stream(device)
