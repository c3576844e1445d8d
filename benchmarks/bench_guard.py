"""Time launches of a command under each guard and under none, from the start to the end of clean-up.

    python benchmarks/bench_guard.py -- python tests/scripts/loop.py

Without a guard the command is watched just the same, and really writes its files: run this in a scratch folder.
Guards take turns, so that a change in the machine's load reaches them all.
"""

import os
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import click

from gradsnap.observe.plan import Plan
from gradsnap.sources.command.channel import read_events, write_plan
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.remote import offline_variables
from gradsnap.sources.command.sandbox.processes import end_processes
from gradsnap.sources.command.supervisor import launch

STEPS = 3
# gradsnap's start-up in each Python of the command, less the sandbox.
WATCH_ONLY = """
import os, pathlib
from gradsnap.sources.command.channel import read_plan
from gradsnap.sources.command.patching import after_import
folder = pathlib.Path(os.environ["BENCH_FOLDER"])
def watch(torch):
    from gradsnap.sources.command.installing import install
    install(read_plan(folder), folder)
after_import("torch", watch)
"""


def unguarded(command, parent):
    with tempfile.TemporaryDirectory(dir=parent) as name:
        write_plan(Plan(STEPS), folder := Path(name))
        (folder / "sitecustomize.py").write_text(WATCH_ONLY)
        path = os.pathsep.join(filter(None, (name, os.environ.get("PYTHONPATH"))))
        variables = os.environ | offline_variables(folder) | {"PYTHONPATH": path, "BENCH_FOLDER": name}
        with subprocess.Popen(
            command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            while (
                not (last := [e for e in read_events(folder) if e.step == STEPS]) or len(last) < last[0].world
            ):
                if process.poll() is not None:
                    raise click.ClickException(f"The command ended before its step {STEPS}.")
                time.sleep(0.03)
            process.send_signal(signal.SIGSTOP)
            end_processes(process.pid, name)
            process.kill()


def guarded(guard, command, parent):
    os.environ["GRADSNAP_GUARD"] = guard
    with launch(Command(command), Plan(STEPS), Path(parent), 600) as running:
        running.wait()
        if running.problem is not None:
            raise click.ClickException(f"{running.problem}\n{running.output}")


@click.command(help=__doc__)
@click.option("--guards", default="namespace,landlock")
@click.option("--repeats", default=7)
@click.argument("command", nargs=-1, required=True)
def main(guards, repeats, command):
    times = {guard: [] for guard in ("none", *guards.split(","))}
    with tempfile.TemporaryDirectory() as parent:
        for _ in range(repeats + 1):  # the first fills the caches
            for guard, found in times.items():
                start = time.perf_counter()
                unguarded(command, parent) if guard == "none" else guarded(guard, command, parent)
                found.append(time.perf_counter() - start)
    base = statistics.median(times["none"][1:])
    for guard, (_, *found) in times.items():
        median = statistics.median(found)
        print(f"{guard}: {median:.2f} s, from {min(found):.2f} to {max(found):.2f}; {median / base - 1:+.1%}")


if __name__ == "__main__":
    main()
