"""Time `snap --help` and `snap show` against a bare start: python benchmarks/bench_startup.py GOLDEN"""

import statistics
import subprocess
import sys
import time


def seconds(*arguments):
    times = []
    for _ in range(11):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    baseline = seconds("-c", "import click, rich.console")
    print(f"baseline {baseline * 1000:.0f} ms")
    for command in (["--help"], ["show", sys.argv[1]]):
        taken = seconds("-m", "gradsnap", *command)
        print(f"snap {command[0]} {taken * 1000:.0f} ms; ratio {taken / baseline:.1f}")
