"""Record and verify a Llama-shaped model with random weights on the GPU, with time and peak memory.

python tools/bench_large.py WORK [--size 3b|300m] [--record-only]
"""

import time
from pathlib import Path

import click
from architectures import write_config

import gradsnap

_SHARED = {"head_dim": 128, "num_key_value_heads": 8, "initializer_range": 0.02, "vocab_size": 32000}
SIZES = {
    "3b": _SHARED
    | {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24, "num_hidden_layers": 29},
    "300m": _SHARED
    | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 16},
}


@click.command(help=__doc__)
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--size", default="3b", type=click.Choice(list(SIZES)))
@click.option("--record-only", is_flag=True)
def main(work, size, record_only):
    golden, start = work / size, time.perf_counter()
    if not golden.exists():
        config = write_config(work / f"{size}-config", "llama", **SIZES[size])
        gradsnap.record(golden, model=config, device="cuda", calibrate="fp32,bf16")
        print(f"recorded in {time.perf_counter() - start:.0f} s", flush=True)
    for options in (
        () if record_only else ({"strategy": "fsdp2", "nproc": 4}, {"backend": "te", "dtype": "bf16"})
    ):
        start = time.perf_counter()
        (report,) = gradsnap.verify(golden, device="cuda", **options)
        print(report, f"\n  in {time.perf_counter() - start:.0f} s; {report.performance}", flush=True)


if __name__ == "__main__":
    main()
