"""A rank's host memory for comparing, by rank count, beside gathering every rank's sums.

    python benchmarks/bench_ranks.py --nproc 2,16

Sums grow with a tensor's rows plus its columns. So thin tensors stand in for a model too large to load
16 times: each of these has as many sums as an 8B Llama's average gradient, of which that has 291.
"""

import argparse
import tempfile
import tracemalloc
from pathlib import Path

import psutil
import torch
from peak_memory import HostPeak

from gradsnap.golden.manifest import Manifest, TaskEntry
from gradsnap.golden.reader import Reader
from gradsnap.golden.writer import Writer
from gradsnap.launch import collective
from gradsnap.launch.launcher import launcher
from gradsnap.launch.protocol import Job, Ranks
from gradsnap.observe.measure.full import FullMeasurer
from gradsnap.observe.measure.ranks import RankSums, combine, measure
from gradsnap.observe.snapshot.pieces import Piece, Snapshot
from gradsnap.sources.builtin.optimizer import gradient_norm

ROWS = 16


def gathered(snapshot, measurer):
    return combine(collective.gather(RankSums(measurer.parts(snapshot, None), {}, set())), measurer)


def on_rank(folder, manifest, sharded, baseline):
    """The most that any rank allocates for arrays and objects, and the most that its resident memory grows."""
    reader, snapshot, rank, size = (
        Reader(folder, manifest),
        Snapshot(),
        collective.rank(),
        collective.world_size(),
    )
    for key, entry in manifest.tensors.items():
        first, last = (ROWS * rank // size, ROWS * (rank + 1) // size) if sharded else (0, ROWS)
        # Every rank's values are its own, so that replicas disagree: the costliest case.
        snapshot.add(key, Piece(torch.full((), 2.0 + rank).expand(last - first, entry.shape[1]), (first, 0)))
    measurer, before = FullMeasurer(reader), psutil.Process().memory_info().rss
    tracemalloc.start()
    with HostPeak(0.02) as resident:
        stats = (gathered if baseline else measure)(snapshot, measurer).stats
        measurer.heat_map(snapshot, key, stats[key])
        gradient_norm(snapshot)
    peaks = collective.gather((tracemalloc.get_traced_memory()[1], resident.bytes - before))
    return [max(values) / 2**20 for values in zip(*peaks, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", default="2,16")
    parser.add_argument("--tensors", type=int, default=29)
    parser.add_argument("--columns", type=int, default=10_240)
    parser.add_argument(
        "--baseline-up-to", type=int, default=4, metavar="RANKS", help="Its memory grows with the square."
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, launcher() as ranks:
        manifest = Manifest(TaskEntry("case", [1]))
        writer = Writer(Path(folder), manifest)
        for number in range(options.tensors):
            writer.add("results", f"grad/{number}", torch.ones(ROWS, options.columns))
        writer.flush()
        for count in map(int, options.nproc.split(",")):
            for sharded, baseline in [(True, False), (False, False), (True, True)][
                : 2 + (count <= options.baseline_up_to)
            ]:
                arguments = (Path(folder), manifest, sharded, baseline)
                allocated, resident = ranks.run(
                    Job(Ranks(count, "cpu"), "bench_ranks:on_rank", arguments), print
                )
                ranks.release()
                what = f"{'sharded' if sharded else 'replicated'}{', gathering all sums' * baseline}"
                print(
                    f"{count} ranks, {what}: {allocated:.0f} MiB allocated, {resident:.0f} MiB more resident",
                    flush=True,
                )


if __name__ == "__main__":
    main()
