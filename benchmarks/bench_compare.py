"""Time the comparison against `load_file` and `assert_close`, with its extra memory and a profile of the host.

    python benchmarks/bench_compare.py GOLDEN [--device cuda]
    python benchmarks/bench_compare.py WORK --size 3b [--device cuda]

The candidate is the golden's own results, already on the device. All read from the page cache. With --size nothing
is recorded: random results of that Llama's shapes are written to WORK, as a full golden and as a sketched one.
"""

import os
from pathlib import Path

import click
import psutil
import torch
from bench_large import SIZES
from compare_profile import print_profile, seconds
from peak_memory import HostPeak
from safetensors.torch import load_file

from gradsnap.calibrate.noise import Noise, NoiseTable
from gradsnap.calibrate.results import write_result, write_sketch
from gradsnap.golden.manifest import Manifest, TaskEntry
from gradsnap.golden.reader import Reader
from gradsnap.golden.writer import Writer
from gradsnap.hub.locate import locate
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.rules import Rule
from gradsnap.observe.run import measured
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.sources.builtin.recording.sketches import sketch_results

TOKENS = 650  # about the built-in batch's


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
    comparison.add(measured(snapshot_of(candidate), comparison.reader))
    assert comparison.verdict()[0] == "pass"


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

    os.sync()  # or writing the files out would run beside the first timings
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
    times["baseline"] = seconds(baseline, device, 3)
    print(f"{len(keys)} results, {gigabytes:.2f} GB on {device}")
    for name, taken in times.items():
        print(
            f"{name}: {taken:.3f} s, {gigabytes / taken:.1f} GB/s, {times['baseline'] / taken:.2f} × the baseline"
        )
    print("extra memory:", ", ".join(f"{place} {amount / 2**20:.0f} MiB" for place, amount in extra.items()))
    print_profile(folder, manifest, files, snapshot_of(candidate), device, times["baseline"])


if __name__ == "__main__":
    main()
