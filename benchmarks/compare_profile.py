"""Where the time of a full golden's comparison goes, and the least that this host allows."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from gradsnap.golden.keys import BACKWARD_KINDS
from gradsnap.golden.pinned import PinnedBuffers, bytes_of
from gradsnap.golden.reader import MAX_READ_THREADS, Reader
from gradsnap.golden.shards import checksum
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.rules import Rule
from gradsnap.observe.measure.full import FullMeasurer
from gradsnap.observe.measure.ranks import RankSums, combine
from gradsnap.observe.run import Phase

THREADS = max(1, min(MAX_READ_THREADS, (os.cpu_count() or 1) - 1))
STAGES = (2**20, 4 * 2**20, 16 * 2**20)
CALLS = 1000


def seconds(work, device, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_bare_loop(folder, manifest, files, device, steps, stage):
    """Some steps of the bytes' way to the device, `stage` bytes at a time, with none of the comparison around them."""
    descriptors = {name: os.open(folder / name, os.O_RDONLY) for name in files}
    stages = [(name, at) for name in files for at in range(0, manifest.files[name].size, stage)]
    target, pinned = torch.empty(stage, dtype=torch.uint8, device=device), PinnedBuffers(stage)

    def share(first):
        staged = pinned.like(target)[0] if device == "cuda" else torch.ones_like(target)
        buffer = bytes_of(staged)
        for name, at in stages[first::THREADS]:
            if "read" in steps:
                os.preadv(descriptors[name], [buffer], at)
            if "checksum" in steps:
                checksum(buffer[: manifest.files[name].size - at])
            if "copy" in steps:
                target.copy_(staged)

    with ThreadPoolExecutor(THREADS) as pool:
        taken = seconds(lambda: list(pool.map(share, range(THREADS))), device, 3)
    for descriptor in descriptors.values():
        os.close(descriptor)
    return taken


def time_bare_loops(folder, manifest, files, device):
    """Each step alone and then together, at whichever stage suits this host's caches."""
    alone = ["read", "checksum", *["copy"] * (device == "cuda")]
    return {
        steps: min(time_bare_loop(folder, manifest, files, device, steps, stage) for stage in STAGES)
        for steps in (*alone, " + ".join(alone))
    }


class _FromDevice(Reader):
    """Hands over the candidate as the golden, which leaves only the arithmetic."""

    def stream(self, windows, device):
        return ((w, torch.atleast_1d(self.pieces[w.key][0].values)[w.start : w.stop]) for w in windows)


def time_own_stages(folder, manifest, snapshot, device):
    unread = _FromDevice(folder, manifest)
    unread.pieces = snapshot.pieces
    measurer = FullMeasurer(unread)
    sums = RankSums(measurer.parts(snapshot, None), {}, set())

    def verdict():
        comparison = Comparison(Reader(folder, manifest), Rule(), "fp32", device)
        comparison.add(Phase(1, BACKWARD_KINDS, combine([sums], measurer), []))

    return {
        "arithmetic": seconds(lambda: measurer.parts(snapshot, None), device),
        "verdict": seconds(verdict, device),
    }


def time_a_call(threads):
    """One that does nothing but give up the GIL and take it back."""

    def calls(_):
        values = torch.zeros(1)
        for _ in range(CALLS):
            values.zero_()

    with ThreadPoolExecutor(threads) as pool:
        return seconds(lambda: list(pool.map(calls, range(threads))), "cpu", 3) / (threads * CALLS)


def print_profile(folder, manifest, files, snapshot, device, baseline):
    bare, own = (
        time_bare_loops(folder, manifest, files, device),
        time_own_stages(folder, manifest, snapshot, device),
    )
    print(
        f"each alone, on {THREADS} threads:",
        ", ".join(f"{name} {t * 1e3:.0f} ms" for name, t in bare.items()),
    )
    print("each alone, on one:", ", ".join(f"{name} {t * 1e3:.0f} ms" for name, t in own.items()))
    # The verdict needs every sum, so it cannot overlap the reading.
    floor = list(bare.values())[-1] + own["verdict"]
    print(f"the bare loop and then the verdict: {floor * 1e3:.0f} ms, {baseline / floor:.2f} × the baseline")
    print(
        f"a torch call: {time_a_call(1) * 1e6:.1f} µs alone, {time_a_call(THREADS) * 1e6:.1f} µs among the threads"
    )
