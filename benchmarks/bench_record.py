"""Count what recording costs, in plain fp32 steps: python benchmarks/bench_record.py MODEL

It counts the high-precision step and every noise probe, with each probe's own building and comparing.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import gradsnap
from gradsnap.sources.builtin.recording.recorder import record_into
from gradsnap.sources.builtin.recording.request import Request


def plain_step_seconds(golden):
    model, batch, times = golden.build_model(), golden.batch(), []
    for _ in range(8):
        start = time.perf_counter()
        model.zero_grad()
        model(**batch).loss.backward()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        marks = []
        record_into(
            Request(model=sys.argv[1]), Path(folder), "cpu", lambda text: marks.append(time.perf_counter())
        )
        seconds = time.perf_counter() - marks[1]  # the first mark is before loading
        step = plain_step_seconds(gradsnap.load(folder))
    print(f"recording {seconds:.1f} s, a plain step {step:.2f} s: {seconds / step:.1f} steps")
