"""Time a command alone, its recording, and its verification.

    python benchmarks/bench_command.py [--steps 10] [--sketch] -- python train.py --max_steps 10

The command must end by itself after that many steps. Run it in a scratch folder, for alone it really writes its files.
"""

import statistics
import subprocess
import sys
import tempfile
import time

import click

SNAP = [sys.executable, "-m", "gradsnap"]


def seconds(command, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@click.command(help=__doc__)
@click.option("--steps", default="10")
@click.option("--sketch", is_flag=True)
@click.option("--repeats", default=3)
@click.option("--dtype", default="fp32", help="Of the one launch that is verified.")
@click.option("--warm", is_flag=True, help="The command has run here before, so its caches are full.")
@click.argument("command", nargs=-1, required=True)
def main(steps, sketch, repeats, dtype, warm, command):
    if not warm:
        seconds(command)
    own = seconds(command, repeats)
    print(f"alone: {own:.1f} s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        record = ["record", "--out", folder, "--steps", steps, *(["--sketch"] if sketch else [])]
        for words, count in ((record, 1), (["verify", folder, "--dtype", dtype], repeats)):
            took = seconds([*SNAP, *words, "--", *command], count)
            print(f"{words[0]}: {took:.1f} s, {took / own:.2f} times", flush=True)


if __name__ == "__main__":
    main()
