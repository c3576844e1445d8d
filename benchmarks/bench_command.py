"""Time a command alone, each launch of its fp32 recording, and its verification.

    python benchmarks/bench_command.py --stop '--max_steps 3' -- python tests/scripts/with_trainer.py --large ...

`--stop` holds the flags that end the command after the three steps that gradsnap compares.
"""

import itertools
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from gradsnap.api.recording import record_golden
from gradsnap.golden.parsing import read_manifest
from gradsnap.sources.builtin.recording.request import Request

SNAP = [sys.executable, "-m", "gradsnap"]


def seconds(command, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def launch_seconds(command, golden):
    """From one launch's announcement to the next, so that all of gradsnap's own work is counted."""
    marks, request = [], Request(command=command, calibrate="fp32")
    record_golden(request, Path(golden), False, lambda line: marks.append(time.perf_counter()))
    return [end - start for start, end in itertools.pairwise([*marks, time.perf_counter()])]


@click.command(help=__doc__)
@click.option("--stop", required=True)
@click.option("--repeats", default=3)
@click.argument("command", nargs=-1, required=True)
def main(stop, repeats, command):
    command = [*command, *shlex.split(stop)]
    seconds(command, 1)  # fills the caches
    own = seconds(command, repeats)
    print(f"alone: {own:.1f} s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        golden = f"{folder}/golden"
        for number, took in enumerate(launch_seconds(command, golden), 1):
            print(f"record, launch {number}: {took:.1f} s, {took / own:.2f} times", flush=True)
        took = seconds([*SNAP, "verify", golden, "--", *command], repeats)
        print(f"verify: {took:.1f} s, {took / own:.2f} times")
        print(f"{read_manifest(Path(golden)).parameter_count():,} parameters")


if __name__ == "__main__":
    main()
