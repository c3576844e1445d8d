"""Time the comparison against `load_file` and `assert_close`, with its extra memory and a profile of the host.

    python tools/bench_compare.py GOLDEN [--device cuda]
    python tools/bench_compare.py WORK --size 3b [--device cuda]

The candidate is the golden's own results, already on the device. All read from the page cache. With --size nothing
is recorded: random results of that Llama's shapes are written to WORK, as a full golden and as a sketched one.
"""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import psutil
import torch
from bench_large import SIZES
from peak_memory import HostPeak
from safetensors.torch import load_file

from gradsnap.compare.comparison import Comparison
from gradsnap.compare.full import FullMeasurer
from gradsnap.compare.rules import Rule
from gradsnap.golden.manifest import Manifest, TaskEntry
from gradsnap.golden.pinned import PinnedBuffers, bytes_of
from gradsnap.golden.reader import MAX_READ_THREADS, STAGE_BYTES, Reader
from gradsnap.golden.shards import checksum
from gradsnap.golden.writer import CHUNK_BYTES, Writer
from gradsnap.hub.locate import locate
from gradsnap.recording.noise import Noise, NoiseTable
from gradsnap.recording.sketches import sketch_results
from gradsnap.recording.truth import write_result, write_sketch
from gradsnap.snapshot.pieces import Snapshot

TOKENS = 650  # about the built-in batch's


def seconds(work, device, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def snapshot_of(results):
    snapshot = Snapshot()
    for key, values in results.items():
        snapshot.add_whole(key, values)
    return snapshot


def random_results(size, device):
    config = SIZES[size]
    hidden, wide, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = config.get("num_key_value_heads", 2) * config.get("head_dim", 16)
    block = [(hidden, hidden), (keys, hidden), (wide, hidden), (hidden,)] * 2 + [(hidden, wide)]
    tables = [(vocabulary, hidden)] * (1 if config.get("tie_word_embeddings", True) else 2)
    shapes = {
        f"grad/{n}": s for n, s in enumerate([*tables, *block * config["num_hidden_layers"], (hidden,)])
    }
    shapes = {"loss": (), "logits": (TOKENS, vocabulary)} | shapes
    return {key: torch.randn(shape, device=device) for key, shape in shapes.items()}


def write_golden(folder, results, sketched):
    """As the recorder writes results. The noise is a constant, which costs a comparison as much as any."""
    folder.mkdir(parents=True)
    manifest = Manifest(TaskEntry("case", [1]), sketched=sketched)
    writer, sketches = Writer(folder, manifest), sketch_results(snapshot_of(results)) if sketched else {}
    for key, values in results.items():
        if key in sketches:
            write_sketch(writer, key, sketches[key])
        else:
            write_result(writer, key, values)
    writer.flush()
    table = NoiseTable(manifest)
    return table.write(folder, {"fp32": Noise(table.zeros() + 1e-7, 1)})


def compare(folder, manifest, candidate, device):
    """From opening the golden's files to the verdict."""
    comparison = Comparison(Reader(folder, manifest), Rule(), "fp32", device)
    comparison.add_backward(snapshot_of(candidate), 1)
    assert comparison.verdict()[0] == "pass"


class _FromDevice(Reader):
    """Hands over the candidate as the golden, which leaves only the arithmetic."""

    def stream(self, windows, device):
        return ((w, torch.atleast_1d(self.results[w.key])[w.start : w.stop]) for w in windows)


def print_profile(folder, manifest, files, candidate, device):
    """The rate of each stage by itself, on as many threads as a comparison has. The slowest is its ceiling."""
    threads = max(1, min(MAX_READ_THREADS, (os.cpu_count() or 1) - 1))
    descriptors = {name: os.open(folder / name, os.O_RDONLY) for name in files}
    stages = [(name, at) for name in files for at in range(0, manifest.files[name].size, STAGE_BYTES)]
    target, pinned = torch.empty(STAGE_BYTES, dtype=torch.uint8, device=device), PinnedBuffers(STAGE_BYTES)

    def share(first, steps):
        staged = pinned.like(target)[0] if device == "cuda" else torch.ones_like(target)
        buffer = bytes_of(staged)
        for name, at in stages[first::threads]:
            if "read" in steps:
                os.preadv(descriptors[name], [buffer], at)
            for start in range(0, STAGE_BYTES, CHUNK_BYTES) if "checksum" in steps else ():
                checksum(buffer[start : start + CHUNK_BYTES])
            if "copy" in steps:
                target.copy_(staged)

    alone = ["read", "checksum", *["copy"] * (device == "cuda")]
    rates, size = {}, sum(values.nbytes for values in candidate.values())
    with ThreadPoolExecutor(threads) as pool:
        for steps in (*alone, " + ".join(alone)):
            taken = seconds(lambda: list(pool.map(share, range(threads), [steps] * threads)), device)  # noqa: B023
            rates[steps] = (size if "read" in steps else len(stages) * STAGE_BYTES) / taken
    for descriptor in descriptors.values():
        os.close(descriptor)
    reader = _FromDevice(folder, manifest)
    reader.results = candidate
    rates["arithmetic"] = size / seconds(
        lambda: FullMeasurer(reader).parts(snapshot_of(candidate), None), device
    )
    print(
        f"each alone, on {threads} threads:", ", ".join(f"{n} {r / 1e9:.1f} GB/s" for n, r in rates.items())
    )


@click.command(help=__doc__)
@click.argument("golden")
@click.option("--size", type=click.Choice(list(SIZES)))
@click.option("--device", default="cpu")
def main(golden, size, device):
    if size:
        folder, small = Path(golden, f"{size}-full"), Path(golden, f"{size}-sketched")
        candidate = random_results(size, device)
        manifest, sketched = write_golden(folder, candidate, False), write_golden(small, candidate, True)
    else:
        folder, manifest = locate(golden)
        if manifest.sketched:
            raise click.UsageError("The baseline needs a full golden. For a sketched one, use --size.")
    keys = manifest.keys("loss", "logits", "grad", step=1)
    files = sorted({manifest.tensors[key].file for key in keys})
    if not size:
        loaded = (pair for name in files for pair in load_file(folder / name, device).items())
        candidate = {key: values.clone() for key, values in loaded if key in keys}
    gigabytes = sum(values.nbytes for values in candidate.values()) / 1e9

    def baseline():
        for name in files:
            for key, values in load_file(folder / name, device).items():
                if key in candidate:
                    torch.testing.assert_close(candidate[key], values)

    before = psutil.Process().memory_info().rss
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with HostPeak(0.005) as host:
        compare(folder, manifest, candidate, device)
    times = {"gradsnap": seconds(lambda: compare(folder, manifest, candidate, device), device)}
    extra = {"host": host.bytes - before}
    if device == "cuda":
        extra["device"] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    if size:
        times["gradsnap, sketched"] = seconds(lambda: compare(small, sketched, candidate, device), device, 7)
    times["baseline"] = seconds(baseline, device)
    print(f"{len(keys)} results, {gigabytes:.2f} GB on {device}")
    for name, taken in times.items():
        print(
            f"{name}: {taken:.3f} s, {gigabytes / taken:.1f} GB/s, {times['baseline'] / taken:.2f} × the baseline"
        )
    print("extra memory:", ", ".join(f"{place} {amount / 2**20:.0f} MiB" for place, amount in extra.items()))
    print_profile(folder, manifest, files, candidate, device)


if __name__ == "__main__":
    main()
