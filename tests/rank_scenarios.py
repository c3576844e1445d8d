"""What tests/test_ranks.py has every rank do."""

import contextlib
import io
import math
import os
import shutil
import tracemalloc

import numpy as np
import torch
import torch.distributed as dist

import gradsnap
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.manifest import MANIFEST_NAME, dump_manifest
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.reader import Reader
from gradsnap.launch import collective
from gradsnap.observe.measure.full import FullMeasurer
from gradsnap.observe.measure.ranks import RankSums, combine, measure
from gradsnap.observe.snapshot.pieces import Piece, Snapshot
from gradsnap.sources.builtin.backends.te.runtime import stage_group
from gradsnap.sources.builtin.matrix import RunSpec
from gradsnap.sources.builtin.mesh import Place
from gradsnap.sources.builtin.optimizer import gradient_norm


def cut(values, layout, rank):
    """This rank's boxes of a matrix, on 4 ranks."""
    rows, columns = values.shape
    boxes = {
        "replicas": [(0, rows, 0, columns)],
        "rows": [(rows * rank // 4, rows * (rank + 1) // 4, 0, columns)],
        "columns, twice": [(0, rows, columns * (rank % 2) // 2, columns * (rank % 2 + 1) // 2)],
        "one rank": [(0, 2, 0, columns), (2, rows, 0, columns)] * (rank == 2),
        "a hole": [(rank, rank + 1, 0, columns)],
    }[layout]
    return [Piece(values[top:bottom, left:right], (top, left)) for top, bottom, left, right in boxes]


def measure_agrees_with_combine(folder, manifest):
    reader, rank = Reader(folder, manifest), dist.get_rank()
    measurer, snapshot = FullMeasurer(reader), Snapshot(not_given={f"of rank {rank}"})
    for key in manifest.keys("grad"):
        _, layout, fault = key.split("/")
        golden = reader.tensor(key)
        generator = torch.Generator().manual_seed(rank if fault != "same" else 0)
        values = golden + 0.01 * torch.randn(golden.shape, generator=generator)
        values[2, 0] += math.nan if (fault, rank) == ("nan", 2) else 0
        for piece in cut(values, layout, rank):
            snapshot.add(key, piece)
    for elementwise in ((0.0, 0.02), None):
        found = measure(snapshot, measurer, elementwise)
        own = RankSums(measurer.parts(snapshot, elementwise), snapshot.problems, snapshot.not_given)
        right = combine(collective.gather(own), measurer)
        assert found.not_given == right.not_given and list(found.stats) == list(right.stats)
        for key, stats in right.stats.items():
            np.testing.assert_allclose(numbers(found.stats[key]), numbers(stats), rtol=1e-12, err_msg=key)
    return {key: stats.replica_gap for key, stats in found.stats.items()}


def numbers(stats):
    parts = [
        [part.rank, *part.offset, *part.shape, part.violations, part.largest_error, part.squared_error]
        for part in stats.parts
    ]
    return np.concatenate([*stats.axes, parts, stats.uncovered_rows, stats.replica_gap], axis=None)


def peak_of_measuring(folder, manifest):
    """Of arrays and objects. One tensor is split by rows, and of the other each rank has its own replica."""
    reader, rank, size, snapshot = (
        Reader(folder, manifest),
        dist.get_rank(),
        dist.get_world_size(),
        Snapshot(),
    )
    sharded = reader.tensor("grad/sharded")
    snapshot.add("grad/sharded", Piece(sharded.chunk(size)[rank], (rank * len(sharded) // size, 0)))
    snapshot.add_whole("grad/replicated", reader.tensor("grad/replicated") + rank)
    # Never stopped: that crashes Python while gloo's threads free a tensor (CPython's gh-128679).
    tracemalloc.start()
    # Those threads now and then free a reduced buffer late, which adds it to a peak. So the least counts.
    peaks = []
    for _ in range(12):
        tracemalloc.clear_traces()
        measure(snapshot, FullMeasurer(reader))
        peaks.append(tracemalloc.get_traced_memory()[1])
    return max(collective.gather(min(peaks)))


def norm_of_shards_and_replicas():
    snapshot = Snapshot()
    if dist.get_rank():  # rank 0 holds nothing
        snapshot.add("grad/sharded", Piece(torch.full((1,), 2.0), (dist.get_rank(),)))
        snapshot.add_whole("grad/replicated", torch.ones(4))
    return collective.gather(gradient_norm(snapshot))


def stages():
    place = Place(RunSpec("golden", "ddp+pp:2", 4), torch.device("cpu"))
    return collective.gather((place.coordinate("pp"), dist.get_process_group_ranks(stage_group(2))))


def outcome_of_check(golden, model):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            return golden.check(model).verdict
        except (CouldNotRun, InputError) as error:
            return f"{said.getvalue()}{type(error).__name__}: {error}"


def checks(source, stale):
    """On some ranks only, then on all, and then with a stale copy on one."""
    golden, rank = gradsnap.load(source), dist.get_rank()
    model = golden.build_model()
    model(**golden.batch()).loss.backward()
    dist.barrier()
    os.environ["GRADSNAP_WAIT"] = "2"
    alone = outcome_of_check(golden, model) if rank == 0 else None
    del os.environ["GRADSNAP_WAIT"]
    dist.barrier()
    together = outcome_of_check(golden, model)
    mixed = outcome_of_check(gradsnap.load(stale) if rank == 0 else golden, model)
    return collective.gather((alone, together, mixed))


def stale_copy(source, folder):
    shutil.copytree(source, folder)
    manifest = read_manifest(folder)
    manifest.reference["date"] = "2020-01-01"
    (folder / MANIFEST_NAME).write_text(dump_manifest(manifest))
    return folder
