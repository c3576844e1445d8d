"""Record and verify a Llama-shaped model with random weights on the GPU, with time and peak memory.

python tools/bench_large.py record WORK [--size 3b|1b|300m]
python tools/bench_large.py verify WORK/3b
"""

import time
from pathlib import Path

import click
from architectures import write_config
from peak_memory import HostPeak

import gradsnap

_SHARED = {"head_dim": 128, "num_key_value_heads": 8, "initializer_range": 0.02, "vocab_size": 32000}
_LLAMA3 = _SHARED | {"vocab_size": 128256, "tie_word_embeddings": False}
SIZES = {
    "8b": _LLAMA3
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32},
    "3b": _SHARED
    | {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24, "num_hidden_layers": 29},
    "1b": _SHARED
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_hidden_layers": 16},
    "300m": _SHARED
    | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 16},
}
RUNS = [{"backend": "te", "dtype": "bf16"}, {"strategy": "fsdp2", "nproc": 4}]


def print_cost(title, start, device_bytes, host_bytes):
    memory = f"device {device_bytes / 2**30:.1f} GiB, host {host_bytes / 2**30:.1f} GiB"
    print(f"{title}: {time.perf_counter() - start:.0f} s; peak of one rank: {memory}", flush=True)


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--size", default="3b", type=click.Choice(list(SIZES)))
def record(work, size):
    """Does a rank's work in this process, where torch's count of device memory can be read."""
    import torch

    from gradsnap.recording.recorder import record_into
    from gradsnap.recording.request import Request

    config = write_config(work / f"{size}-config", "llama", **SIZES[size])
    (work / size).mkdir()
    request, start = Request(model=str(config), calibrate="fp32,bf16"), time.perf_counter()
    with HostPeak(0.2) as host:
        record_into(
            request, work / size, "cuda", lambda text: print(f"{time.perf_counter() - start:.0f} s: {text}")
        )
    print_cost("record", start, torch.cuda.max_memory_allocated(), host.bytes)


@main.command()
@click.argument("golden")
def verify(golden):
    for options in RUNS:
        start = time.perf_counter()
        with HostPeak(0.2, descendants=True) as host:
            (report,) = gradsnap.verify(golden, device="cuda", **options)
        print(report, report.performance, sep="\n", flush=True)
        if report.performance:
            print_cost(f"verify {options}", start, report.performance.peak_memory_bytes, host.bytes)


if __name__ == "__main__":
    main()
