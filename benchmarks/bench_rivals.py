"""gradsnap, msprobe and torch's DebugMode on the planted bugs that run in one process: located, seconds and bytes.

    python benchmarks/bench_rivals.py CHECKOUTS WORK

Each tool sees one step of the correct trainer with the whole batch, and one of the bug with two micro-batches. A bug is
located if the first place that a tool flags is in its module. msprobe is `pip install mindstudio-probe`.
"""

import contextlib
import csv
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from bench_locate import SCRIPT, WARM, parser, plant
from planted_bugs import BUGS
from warm_launcher import serve

import gradsnap

RIVALS = SCRIPT.with_name("rival_locators.py")


def size(files):
    return sum(file.stat().st_size for file in files if file.is_file())


def first_of_msprobe(golden, candidate):
    """The first module's row that its comparison calls an error or a warning."""
    compare = ["compare", "-tp", candidate / "step0", "-gp", golden / "step0", "-o", candidate / "compared"]
    subprocess.run([sys.executable, "-m", "msprobe.msprobe", *compare], check=True, capture_output=True)
    with next((candidate / "compared").glob("*.csv")).open(encoding="utf-8-sig") as file:
        flagged = (row["NPU Name"] for row in csv.DictReader(file) if row["Result"] in ("error", "warning"))
        return next((name for name in flagged if name.startswith("Module.")), "")


def first_of_debugmode(golden, candidate):
    """The module of the first line in which the logs differ. Its own comparison refuses logs of other lengths."""
    module = ""
    for one, other in zip(
        *((folder / "0").read_text().splitlines() for folder in (golden, candidate)), strict=False
    ):
        if found := re.search(r"\[nn.Mod\] (\S+)", other):
            module = found[1]
        if one != other:
            break
    return module


def main(args):
    # nanoGPT draws other samples for two micro-batches, and only gradsnap can put the golden's in.
    bugs = [bug for bug in BUGS if bug.layout == "accumulate" and bug.trainer != "nanogpt" and bug.module]
    located, seconds, stored = Counter(), Counter(), {}
    (folder := args.work / "empty").mkdir(parents=True, exist_ok=True)
    with serve(WARM) as on, contextlib.chdir(folder):
        for bug in bugs:
            right = bug.trainer, "single", "fp32", args.checkouts
            wrong = bug.trainer, bug.layout, "fp32", args.checkouts, bug.file, plant(bug, args)[0]
            for tool, first in (("msprobe", first_of_msprobe), ("debugmode", first_of_debugmode)):
                golden, candidate = (args.work / f"{tool}-{name}" for name in (bug.trainer, bug.name))
                if not golden.exists():
                    subprocess.run(on(1, RIVALS, tool, golden, *right), check=True, capture_output=True)
                stored[tool, bug.trainer], start = size(golden.rglob("*")), time.monotonic()
                subprocess.run(on(1, RIVALS, tool, candidate, *wrong), check=True, capture_output=True)
                place = first(golden, candidate)
                seconds[tool] += time.monotonic() - start
                located[tool] += f".{bug.module}." in f"{place}."
                print(f"{bug.name}, {tool}: {place}", flush=True)
            if not (golden := args.work / bug.trainer).exists():
                gradsnap.record(golden, command=on(1, SCRIPT, *right), steps=1)
            stored["gradsnap", bug.trainer], start = size(Path(golden).glob("traces-*")), time.monotonic()
            (report,) = gradsnap.verify(golden, command=on(1, SCRIPT, *wrong))
            seconds["gradsnap"] += time.monotonic() - start
            located["gradsnap"] += report.first_module == bug.module
    for tool in seconds:
        sizes = {trainer: count for (name, trainer), count in stored.items() if name == tool}
        print(
            f"{tool}: located {located[tool]} of {len(bugs)}, {seconds[tool] / len(bugs):.1f} s each, bytes {sizes}"
        )


if __name__ == "__main__":
    main(parser.parse_args())
