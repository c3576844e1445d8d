"""Record and verify a Llama-shaped model with random weights on the GPU, with time and peak memory.

python benchmarks/bench_large.py record WORK [--size 70b|8b|3b|1b|300m] [--sketch] [--then-verify]
python benchmarks/bench_large.py verify WORK/3b [--run strategy=ddp,nproc=2]...
python benchmarks/bench_large.py both WORK [--size 1b]
"""

import gc
import sys
import time
from pathlib import Path

import click
from architectures import write_config
from peak_memory import HostPeak

import gradsnap

_SHARED = {"head_dim": 128, "num_key_value_heads": 8, "initializer_range": 0.02, "vocab_size": 32000}
_LLAMA3 = _SHARED | {"vocab_size": 128256, "tie_word_embeddings": False}
SIZES = {
    # At the usual 0.02, a random model this wide and deep is chaotic, and bf16's noise drowns its gradients.
    "70b": _LLAMA3
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80}
    | {"initializer_range": 0.006},
    "8b": _LLAMA3
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32},
    "3b": _SHARED
    | {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24, "num_hidden_layers": 29},
    "1b": _SHARED
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_hidden_layers": 16},
    "300m": _SHARED
    | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 16},
    # For a CPU: as deep as 70b, and each layer has the same gain.
    "narrow": {
        "hidden_size": 128,
        "intermediate_size": 448,
        "num_hidden_layers": 80,
        "initializer_range": 0.048,
    }
    | {"num_attention_heads": 8, "vocab_size": 2048, "tie_word_embeddings": False},
}
RUNS = ["backend=te,dtype=bf16", "strategy=fsdp2,nproc=4"]
device_option = click.option("--device", default="cuda", type=click.Choice(["cuda", "cpu"]))


def print_cost(title, start, device_bytes, host_bytes):
    memory = f"device {device_bytes / 2**30:.1f} GiB, host {host_bytes / 2**30:.1f} GiB"
    print(f"{title}: {time.perf_counter() - start:.0f} s; peak of one rank: {memory}", flush=True)


def print_drawing_speed(device):
    from gradsnap.golden.generator import uniform

    count = 2**28 if device == "cuda" else 2**20
    for _ in range(2):  # the first compiles
        start = time.perf_counter()
        uniform("trial", 0, count, device)[-1].item()
    print(f"seeded weights are drawn at {count / (time.perf_counter() - start) / 1e9:.3g} billion a second")


def record_here(work, size, name, device, **options):
    """Does a rank's work in this process, where torch's count of device memory can be read."""
    import torch

    from gradsnap.golden.parsing import read_manifest
    from gradsnap.sources.builtin.recording.recorder import record_into
    from gradsnap.sources.builtin.recording.request import Request

    config, folder = write_config(work / f"{size}-config", "llama", **SIZES[size]), work / name
    folder.mkdir()
    request = Request(model=str(config), calibrate="fp32,bf16", device=device, **options)
    if request.sketch:
        print_drawing_speed(device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    with HostPeak(0.2) as host:
        record_into(
            request,
            folder,
            device,
            lambda text: print(f"{time.perf_counter() - start:.0f} s: {text}", flush=True),
        )
    print_cost(
        f"record {name}", start, torch.cuda.max_memory_allocated() if device == "cuda" else 0, host.bytes
    )
    manifest, megabytes = read_manifest(folder), sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    noise = {dtype: entry.typical for dtype, entry in manifest.noise.items()}
    print(f"{manifest.parameter_count():,} parameters, {megabytes:.1f} MB, noise {noise}")
    print(manifest.reference, *manifest.warnings, sep="\n", flush=True)
    gc.collect()
    torch.cuda.empty_cache()  # for the ranks that verify
    return folder


def verify_once(golden, device, **options):
    start = time.perf_counter()
    with HostPeak(0.2, descendants=True) as host:
        (report,) = gradsnap.verify(golden, device=device, **options)
    print(report, report.performance, sep="\n", flush=True)
    if report.performance:
        print_cost(f"verify {options}", start, report.performance.peak_memory_bytes, host.bytes)
    return report.verdict == "pass"


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--size", default="3b", type=click.Choice(list(SIZES)))
@click.option("--sketch", is_flag=True)
@click.option("--rows", type=int, help="Fewer than the built-in batch's 19 take less arithmetic.")
@click.option("--block-by-block", is_flag=True, help="Even if it fits.")
@click.option("--then-verify", is_flag=True, help="Block by block, in bf16.")
@device_option
def record(work, size, then_verify, device, **options):
    golden = record_here(work, size, size + "-sketch" * options["sketch"], device, **options)
    if then_verify:
        sys.exit(not verify_once(golden, device, dtype="bf16", block_by_block=True))


@main.command()
@click.argument("golden")
@click.option("--run", "runs", multiple=True, default=RUNS, help="Options of verify, as NAME=VALUE,...")
@device_option
def verify(golden, runs, device):
    options = (dict(pair.split("=") for pair in run.split(",")) for run in runs)
    passed = [verify_once(golden, device, **each) for each in options]
    sys.exit(not all(passed))


@main.command()
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--size", default="1b", type=click.Choice(list(SIZES)))
@click.option("--rows", type=int)
@device_option
def both(work, size, rows, device):
    """Record a sketched golden whole and block by block, and compare the two."""
    from gradsnap.cli.main import main as snap

    whole = record_here(work, size, f"{size}-whole", device, sketch=True, rows=rows)
    blocks = record_here(work, size, f"{size}-blocks", device, sketch=True, rows=rows, block_by_block=True)
    if not all([verify_once(blocks, device, dtype="bf16"), verify_once(whole, device, block_by_block=True)]):
        sys.exit(1)
    sys.argv = ["snap", "diff", str(whole), str(blocks)]
    snap()


if __name__ == "__main__":
    main()
