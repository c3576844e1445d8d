"""Time 20 runs of a command as a hunt makes them, side by side, and one after another.

    python benchmarks/bench_hunt.py WORK [--device cuda] [--only hunt|serial]

A golden that WORK already has is used again.
"""

import itertools
import sys
import time
from pathlib import Path

import click

import gradsnap

LOOP = Path(__file__).resolve().parents[1] / "tests" / "scripts" / "loop.py"
VARY = {
    "batch": [f"--batch {16 // parts} --accumulate {parts}" for parts in (1, 2, 4, 8, 16)],
    "memory": ["", "--recompute"],
    "optimizer": ["", "--optimizer fused"],
}


def hunt(golden, command):
    return gradsnap.verify(
        golden, command=[*command, *(f"{{{name}}}" for name in VARY)], vary=VARY, every=True
    )


def serial(golden, command):
    every = (" ".join(values).split() for values in itertools.product(*VARY.values()))
    return [report for words in every for report in gradsnap.verify(golden, command=[*command, *words])]


@click.command(help=__doc__)
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--device", default="cpu")
@click.option("--only", type=click.Choice(["hunt", "serial"]))
def main(work, device, only):
    golden, command = work / "golden", [sys.executable, LOOP, "--device", device]
    if not golden.exists():
        gradsnap.record(golden, command=command, calibrate="fp32")
    for way in (way for way in (serial, hunt) if only in (None, way.__name__)):
        start = time.monotonic()
        passed = [report.passed for report in way(golden, command)]
        print(
            f"{way.__name__}: {sum(passed)} of {len(passed)} pass, in {time.monotonic() - start:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
