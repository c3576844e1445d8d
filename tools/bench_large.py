"""Record and verify a Llama-shaped model with random weights on the GPU, with time and peak memory.

python tools/bench_large.py WORK [--size 3b|300m] [--record-only]
"""

import contextlib
import re
import subprocess
import threading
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
RUNS = [{"backend": "te", "dtype": "bf16"}, {"strategy": "fsdp2", "nproc": 4}]


@contextlib.contextmanager
def measured(title):
    """Prints the time, and the peaks of the process that holds the most of the GPU, sampled twice a second."""
    done, peaks, start = threading.Event(), {"device": 0, "host": 0}, time.perf_counter()
    query = ["nvidia-smi", "--query-compute-apps=used_memory,pid", "--format=csv,noheader,nounits"]

    def sample():
        while not done.wait(0.5):
            lines = subprocess.check_output(query, text=True).splitlines()
            with contextlib.suppress(ValueError, TypeError, OSError):  # no process yet, or none any more
                used, pid = max(tuple(map(int, line.split(","))) for line in lines)
                if used >= peaks["device"]:
                    peaks["device"], status = used, Path(f"/proc/{pid}/status").read_text()
                    peaks["host"] = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024

    threading.Thread(target=sample, daemon=True).start()
    yield
    done.set()
    memory = ", ".join(f"{place} {mebibytes / 1024:.1f} GiB" for place, mebibytes in peaks.items())
    print(f"{title}: {time.perf_counter() - start:.0f} s; {memory}", flush=True)


@click.command(help=__doc__)
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--size", default="3b", type=click.Choice(list(SIZES)))
@click.option("--record-only", is_flag=True)
def main(work, size, record_only):
    golden = work / size
    if not golden.exists():
        config = write_config(work / f"{size}-config", "llama", **SIZES[size])
        with measured("record"):
            gradsnap.record(golden, model=config, device="cuda", calibrate="fp32,bf16")
    for options in () if record_only else RUNS:
        with measured(f"verify {options}"):
            (report,) = gradsnap.verify(golden, device="cuda", **options)
        print(report, report.performance, sep="\n", flush=True)


if __name__ == "__main__":
    main()
