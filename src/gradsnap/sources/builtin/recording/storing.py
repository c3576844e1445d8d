"""Choose how each weight and batch tensor is kept: stored, linked to its checkpoint, or as a seed."""

import math
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.golden.derived import draw_rows
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import Seeded, TensorEntry
from gradsnap.golden.pinned import PinnedBuffers
from gradsnap.golden.writer import CHUNK_BYTES, Writer, checksums_of, entry_for
from gradsnap.hub.locate import locate
from gradsnap.sources.builtin.recording.linking import Checkpoint
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.builtin.tasks.huggingface.source import has_weights

MOST_SMALL_ELEMENTS = 2**13
_SAMPLE_ELEMENTS = 2**18
_CHUNKS_AT_ONCE = 32
_CHECKSUM_THREADS = 6
_LEAST_RUN = 256  # elements that share a mean


def drawing_device(request: Request) -> torch.device:
    on_gpu = request.device != "cpu" and torch.cuda.device_count()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


class InputStore:
    """Only a sketched golden has seeds, so that any program can read a full one's inputs."""

    def __init__(self, request: Request, writer: Writer) -> None:
        self._writer, self._seed, task = writer, request.seed, writer.manifest.task
        fresh = writer.manifest.sketched and request.model is not None
        self._draws_weights = fresh and (request.shrink or not has_weights(task))
        self._draws_batches = fresh and request.data is None
        self._old = locate(request.from_golden)[1] if request.from_golden else None
        self._device = drawing_device(request)
        self._pinned = PinnedBuffers(_CHUNKS_AT_ONCE * CHUNK_BYTES)
        if request.link_weights and not (task.model and has_weights(task)):
            raise InputError(
                "--link-weights needs weights from the Hub, or in a checkpoint's folder. Drop it."
            )
        self._checkpoint = Checkpoint(task) if request.link_weights else None
        self._linked = 0
        self._kept: dict[str, Tensor] = {}

    def add_weight(self, name: str, values: Tensor) -> None:
        key, values = key_of("weight", name), values.detach()
        if self._checkpoint is None:
            self._add("weights", key, values, self._draws_weights, runs=1)
        elif link := self._checkpoint.find(name, values):
            entry = entry_for(key, values)
            entry.link, entry.checksums = link, checksums_of(entry, values.contiguous())
            self._writer.note(key, entry)
            self._linked += 1
        elif self._checkpoint.files and (values.numel() <= MOST_SMALL_ELEMENTS or self._was_stored(key)):
            self._kept[key] = values  # not worth loading the whole model for, or that may not give it
        else:
            self._writer.add("weights", key, values)  # to be rebuilt by loading the model

    def add_seeded_weight(self, name: str, like: Tensor, seeded: Seeded) -> None:
        key = key_of("weight", name)
        old = self._old.tensors.get(key) if self._old else None
        self._writer.note(key, old or self._drawn(entry_for(key, like), seeded))

    def end_weights(self) -> None:
        if self._checkpoint is not None and self._checkpoint.files and not self._linked:
            raise InputError(
                f"None of the weights are in the checkpoint of {self._writer.manifest.task.model}. Drop --link-weights."
            )
        for key, values in self._kept.items():
            self._writer.add("inputs", key, values)

    def add_batch(self, key: str, values: Tensor) -> None:
        """Each row and channel keeps its own level."""
        counts = (math.prod(values.shape[:axes]) for axes in (2, 1))
        runs = next((count for count in counts if values.numel() >= count * _LEAST_RUN), 1)
        self._add("inputs", key, values, self._draws_batches, runs)

    def _was_stored(self, key: str) -> bool:
        if self._old is None:
            return False
        file = self._old.files.get(self._old.tensors[key].file) if key in self._old.tensors else None
        return file is None or not file.linked

    def _add(self, group: str, key: str, values: Tensor, may_draw: bool, runs: int) -> None:
        seeded = _like(values, f"{self._seed}/{key}", runs) if may_draw else None
        old = self._old.tensors.get(key) if self._old and self._writer.manifest.sketched else None
        if old and old.seeded:
            self._writer.note(key, old)
        elif seeded is not None:
            self._writer.note(key, self._drawn(entry_for(key, values), seeded))
        else:
            self._writer.add(group, key, values)

    def _drawn(self, entry: TensorEntry, seeded: Seeded) -> TensorEntry:
        entry.seeded, rows = seeded, entry.chunk_rows * _CHUNKS_AT_ONCE

        def checksums(start: int) -> list[str]:
            values = draw_rows(seeded, entry.shape, start, min(start + rows, entry.rows), self._device)
            # Copying to pageable memory would take ten times as long as all the rest.
            return checksums_of(
                entry, values if values.is_cpu else self._pinned.like(values)[0].copy_(values)
            )

        with ThreadPoolExecutor(_CHECKSUM_THREADS if self._device.type == "cuda" else 1) as pool:
            entry.checksums = [
                each for some in pool.map(checksums, range(0, entry.rows, rows)) for each in some
            ]
        return entry


def _like(values: Tensor, seed: str, runs: int) -> Seeded | None:
    """How to draw others with the same means and deviation, if these are large and nothing but noise or constant."""
    if values.dtype != torch.float32 or values.numel() <= MOST_SMALL_ELEMENTS:
        return None
    deviations, means = torch.std_mean(values.reshape(runs, -1), 1)
    deviation = float(deviations.square().mean().sqrt())
    if not deviation:
        return seeded_like(seed, 0.0, means.tolist())
    # Padding, an identity or a table of sines is there for a reason.
    width, run = values.shape[-1], values.numel() // runs
    count = min(values.numel(), max(_SAMPLE_ELEMENTS, 2 * width))
    sample = (values.flatten()[:count] - means[torch.arange(count) // run]) / deviation
    correlations = [(sample[lag:] * sample[:-lag]).mean().abs() for lag in (1, width) if lag < count]
    is_dense = values.count_nonzero() > 0.98 * values.numel()
    if not (is_dense and max(correlations) < 0.06 and sample.pow(4).mean() < 4):
        return None
    return seeded_like(seed, deviation, means.tolist())


def seeded_like(seed: str, deviation: float, means: list[float]) -> Seeded:
    if not deviation:
        return Seeded(seed, 0.0, [float(mean) for mean in means])
    # Rounded, so that torch's own draw, which varies between releases, seldom matters.
    deviation = float(f"{deviation:.2g}")
    levels = [float(f"{round(10 * mean / deviation) * deviation / 10:.4g}") for mean in means]
    return Seeded(seed, float(f"{math.sqrt(3) * deviation:.7g}"), levels)
