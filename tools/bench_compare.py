"""Time the comparison against `load_file` and `assert_close`, and measure its extra memory.

    python tools/bench_compare.py GOLDEN [--device cuda]

The candidate is the golden's own results, already on the device. Both read from the page cache.
"""

import statistics
import time

import click
import psutil
import torch
from peak_memory import HostPeak
from safetensors.torch import load_file

from gradsnap.compare.comparison import Comparison
from gradsnap.compare.rules import Rule
from gradsnap.golden.reader import Reader
from gradsnap.hub.locate import locate
from gradsnap.snapshot.pieces import Snapshot


def seconds(work, device, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@click.command(help=__doc__)
@click.argument("golden")
@click.option("--device", default="cpu")
def main(golden, device):
    folder, manifest = locate(golden)
    keys = manifest.keys("loss", "logits", "grad", step=1)
    files = sorted({manifest.tensors[key].file for key in keys})
    candidate = {
        key: values.clone()
        for name in files
        for key, values in load_file(folder / name, device).items()
        if key in keys
    }
    size = sum(values.nbytes for values in candidate.values())

    def ours():
        snapshot = Snapshot()
        for key, values in candidate.items():
            snapshot.add_whole(key, values)
        comparison = Comparison(Reader(folder, manifest), Rule(), "fp32", device)
        comparison.add_backward(snapshot, 1)
        assert comparison.verdict()[0] == "pass"

    def baseline():
        for name in files:
            for key, values in load_file(folder / name, device).items():
                if key in candidate:
                    torch.testing.assert_close(candidate[key], values)

    before = psutil.Process().memory_info().rss
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with HostPeak(0.005) as host:
        ours()
    time_ours = seconds(ours, device)
    extra = {"host": host.bytes - before}
    if device == "cuda":
        extra["device"] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    time_baseline = seconds(baseline, device)
    print(f"{manifest.parameter_count():,} parameters, {size / 1e9:.2f} GB on {device}")
    print(f"gradsnap {time_ours:.3f} s, {size / time_ours / 1e9:.1f} GB/s")
    print(
        f"baseline {time_baseline:.3f} s, {size / time_baseline / 1e9:.1f} GB/s; ratio {time_baseline / time_ours:.2f}"
    )
    print("extra memory:", ", ".join(f"{place} {amount / 2**20:.0f} MiB" for place, amount in extra.items()))


if __name__ == "__main__":
    main()
