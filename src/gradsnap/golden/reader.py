"""Read a golden's tensors, or only some of their rows, with every byte checked."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.golden.derived import derive_rows, draw_rows
from gradsnap.golden.manifest import Manifest, TensorEntry
from gradsnap.golden.pinned import PinnedBuffers, bytes_of, use_copy_stream
from gradsnap.golden.shards import open_shard, read_rows

WINDOW_BYTES = 32 * 2**20
# A window is read, checked and copied in stages that fit the CPU's cache.
STAGE_BYTES = 8 * 2**20
# More only wait for the GIL: on 16 cores, 15 are slower.
MAX_READ_THREADS = 12
# Reading runs ahead by bytes: counted in windows, small tensors would leave threads idle.
AHEAD_BYTES = 512 * 2**20
# Below this, a hand-over to a thread costs more than the read.
_THREAD_THRESHOLD_BYTES = 2**20
_CACHE_BYTES = 128 * 2**20


class Window(NamedTuple):
    """A run of whole chunks of one tensor."""

    key: str
    start: int
    stop: int


@functools.cache
def _reading_threads(count: int, device: torch.device, process: int) -> ThreadPoolExecutor:
    """Kept, since starting them takes as long as reading 100 MB. A forked process needs its own."""
    return ThreadPoolExecutor(count, initializer=use_copy_stream, initargs=(device,))


class Reader:
    def __init__(self, folder: Path, manifest: Manifest, linked_folder: Path | None = None) -> None:
        self.folder = folder
        self.manifest = manifest
        self.linked_folder = linked_folder or folder
        # A golden small enough stays in memory, so a matrix reads it once.
        self._cache: dict[Window, Tensor] = {}
        self._drawn_right: set[tuple[str, torch.device]] = set()
        derived = sum(entry.rows * entry.row_bytes for entry in manifest.tensors.values() if entry.is_derived)
        self._caches = derived + sum(file.size for file in manifest.files.values()) <= _CACHE_BYTES

    def tensor(self, key: str) -> Tensor:
        """The whole tensor, as the caller's own copy."""
        self._require_whole(key)
        return self.stored(key)

    def stored(self, key: str) -> Tensor:
        """The same, or its sketch where the golden has only that."""
        entry = self.manifest.tensors[key]
        values = self._read(Window(key, 0, entry.rows)).reshape(entry.stored_shape)
        return values.to(getattr(torch, entry.given_as or entry.dtype), copy=self._caches)

    def stored_arrays(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        """Many small fp32 tensors or sketches, for which opening a file and calling torch would cost the most."""
        entries, arrays = self.manifest.tensors, {}
        for _, group in itertools.groupby(keys, lambda key: entries[key].file):
            neighbours = list(group)
            with open_shard(self._path(entries[neighbours[0]])) as shard:
                for key in neighbours:
                    arrays[key] = np.empty(entries[key].stored_shape, entries[key].dtype)
                    read_rows(shard, key, entries[key], 0, arrays[key].data.cast("B"))
        return arrays

    def drawn(self, key: str, device: torch.device) -> Tensor:
        """A seeded tensor, made on `device`. It is checked the first time, since a check waits for the device."""
        entry = self.manifest.tensors[key]
        if entry.seeded and (key, device) in self._drawn_right:
            return draw_rows(entry.seeded, entry.shape, 0, entry.rows, device)
        values = self._derive(Window(key, 0, entry.rows), device)
        self._drawn_right.add((key, device))
        return values

    def windows(self, key: str, spans: Iterable[tuple[int, int]]) -> list[Window]:
        """The fewest windows that hold the rows in `spans`."""
        self._require_whole(key)
        entry = self.manifest.tensors[key]
        rows, length = entry.chunk_rows, entry.rows
        chunks = {chunk for start, stop in spans for chunk in range(start // rows, -(-stop // rows))}
        most_rows, runs = WINDOW_BYTES // max(1, entry.row_bytes), list[list[int]]()
        for chunk in sorted(chunks):
            start, stop = chunk * rows, min((chunk + 1) * rows, length)
            if runs and runs[-1][1] == start and stop - runs[-1][0] <= most_rows:
                runs[-1][1] = stop
            else:
                runs.append([start, stop])
        return [Window(key, start, stop) for start, stop in runs]

    def stream(self, windows: Iterable[Window], device: torch.device) -> Iterator[tuple[Window, Tensor]]:
        """Yield each window on `device`, while threads read, check and copy the next few.

        A scalar comes as one row. Callers must not change what they are given.
        """
        threads = max(1, min(MAX_READ_THREADS, (os.cpu_count() or 1) - 1))
        most_waiting = min(AHEAD_BYTES, (threads + 2) * 2 * WINDOW_BYTES)
        pending: deque[tuple[Window, Future[Tensor] | None]] = deque()
        consumer = torch.cuda.current_stream(device) if device.type == "cuda" else None
        pinned = PinnedBuffers(STAGE_BYTES)

        def fetch(window: Window) -> Tensor:
            if consumer is None or self._caches:
                values = self._read(window).to(device)
            else:
                values = self._upload(window, device, pinned)
            if consumer is not None:
                values.record_stream(consumer)
            return values

        def take() -> tuple[Window, Tensor]:
            window, future = pending.popleft()
            return window, future.result() if future else self._read(window).to(device, non_blocking=True)

        pool, waiting = _reading_threads(threads, device, os.getpid()), 0
        try:
            for window in windows:
                size = self._size(window)
                waiting += size
                while pending and waiting > most_waiting:
                    waiting -= self._size(pending[0][0])
                    yield take()
                threaded = size >= _THREAD_THRESHOLD_BYTES and window not in self._cache
                pending.append((window, pool.submit(fetch, window) if threaded else None))
            while pending:
                yield take()
        finally:
            wait([future for _, future in pending if future and not future.cancel()])

    def _require_whole(self, key: str) -> None:
        if self.manifest.tensors[key].bands:
            raise InputError(
                f"This needs all of '{key}', and the golden at {self.folder} has only its sketch. "
                "Record it again with --from and --no-sketch."
            )

    def _upload(self, window: Window, device: torch.device, pinned: PinnedBuffers) -> Tensor:
        entry = self.manifest.tensors[window.key]
        if entry.is_derived:
            return self._derive(window, device).to(device)
        values = self._empty(window, device=device)
        with open_shard(self._path(entry)) as shard:
            for first_row, target in self._stages(window, values):
                staged, buffer = pinned.like(target)
                read_rows(shard, window.key, entry, first_row, buffer)
                target.copy_(staged)  # blocking, so that the buffer is free for the next stage
        return values

    def _read(self, window: Window) -> Tensor:
        if window in self._cache:
            return self._cache[window]
        entry = self.manifest.tensors[window.key]
        values = self._empty(window, device="cpu")
        if values.numel() and entry.is_derived:
            values = self._derive(window, values.device)
        elif values.numel():
            with open_shard(self._path(entry)) as shard:
                for first_row, target in self._stages(window, values):
                    read_rows(shard, window.key, entry, first_row, bytes_of(target))
        if self._caches:
            self._cache[window] = values
        return values

    def _derive(self, window: Window, device: torch.device) -> Tensor:
        entry = self.manifest.tensors[window.key]
        return derive_rows(self.manifest.task, window.key, entry, window.start, window.stop, device)

    def _stages(self, window: Window, values: Tensor) -> Iterable[tuple[int, Tensor]]:
        """Each stage's first row, and its part of `values`."""
        entry = self.manifest.tensors[window.key]
        rows = entry.chunk_rows * max(1, STAGE_BYTES // (entry.chunk_rows * entry.row_bytes))
        starts = range(window.start, window.stop, rows)
        return zip(starts, values.split(rows) if len(starts) > 1 else [values], strict=True)

    def _empty(self, window: Window, **placement: Any) -> Tensor:
        entry = self.manifest.tensors[window.key]
        shape = (window.stop - window.start, *entry.stored_shape[1:])
        return torch.empty(shape, dtype=getattr(torch, entry.dtype), **placement)

    def _size(self, window: Window) -> int:
        return (window.stop - window.start) * self.manifest.tensors[window.key].row_bytes

    def _path(self, entry: TensorEntry) -> Path:
        return (self.linked_folder if self.manifest.files[entry.file].linked else self.folder) / entry.file
