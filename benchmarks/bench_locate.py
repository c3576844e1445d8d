"""How often a failing command's report names the module and the line of a bug that was planted in an outside trainer.

    python benchmarks/bench_locate.py CHECKOUTS WORK [--dtype bf16] [--only WORD ...]

CHECKOUTS has nanoGPT (3adf61e), torchtitan (v0.2.2) and megatron (Megatron-LM core_v0.16.1), whose dependencies must be
importable. Each golden is of one rank and is kept in WORK, and each bug is verified under another layout.
"""

import argparse
import contextlib
import sys
from collections import Counter
from pathlib import Path

from planted_bugs import BUGS
from warm_launcher import TORCH, serve

import gradsnap

SCRIPT = Path(__file__).resolve().with_name("outside_trainers.py")
WARM = [*TORCH, "transformers.trainer", "trl.trainer.sft_trainer", "lightning"]
HAVE_BF16 = ("trainer", "trl", "lightning", "megatron")  # on a CPU

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkouts", type=lambda path: Path(path).resolve())
parser.add_argument("work", type=lambda path: Path(path).resolve())
parser.add_argument("--dtype", default="fp32", choices=["fp32", "bf16"])
parser.add_argument("--only", nargs="*", help="Names of trainers or of bugs.")
parser.add_argument("--verbose", action="store_true")


def plant(bug, args):
    """The edited file, and its faulty line."""
    roots = [*map(Path, sys.path), *args.checkouts.iterdir()]
    relative = bug.file.replace(".", "/") + ".py"
    source = next(root / relative for root in roots if (root / relative).is_file())
    text, line = bug.plant(source.read_text())
    (edited := args.work / bug.name / source.name).parent.mkdir(exist_ok=True)
    edited.write_text(text)
    return edited, line


def score(bug, report, edited, line):
    place = report.location
    if report.verdict != "fail" or place is None:
        return [f"not caught ({report.verdict})"]
    if place.module == bug.module and (place.module or place.phase == bug.phase):
        marks = ["right module"]
    elif place.module is None:
        marks = ["no module"]
    else:
        marks = ["enclosing module" if (bug.module or "").startswith(f"{place.module}.") else "WRONG MODULE"]
    if bug.has_line and place.file and (Path(place.file).resolve(), place.line) == (edited, line):
        marks.append("right line")
    return ["caught", *marks, *(["right phase"] if place.phase == bug.phase else [])]


def main(args):
    bugs = [bug for bug in BUGS if not args.only or {bug.trainer, bug.name} & set(args.only)]
    bugs = [bug for bug in bugs if args.dtype == "fp32" or bug.trainer in HAVE_BF16]
    totals = Counter()
    (folder := args.work / "empty").mkdir(parents=True, exist_ok=True)
    with serve(WARM) as on, contextlib.chdir(folder):
        for bug in bugs:
            if not (golden := args.work / bug.trainer).exists():
                gradsnap.record(
                    golden, command=on(1, SCRIPT, bug.trainer, "single", "fp32", args.checkouts), steps=1
                )
                size = sum(file.stat().st_size for file in golden.glob("traces-*"))
                print(f"{bug.trainer}: {size} bytes of summaries for one step", flush=True)
            edited, line = plant(bug, args)
            words = bug.trainer, bug.layout, args.dtype, args.checkouts, bug.file, edited
            command = on(1 if bug.layout == "accumulate" else 2, SCRIPT, *words)
            # With a dtype, no second run in fp32 helps.
            dtype = "bf16-mixed" if args.dtype == "bf16" else None
            (report,) = gradsnap.verify(golden, command=command, dtype=dtype)
            marks = score(bug, report, edited, line)
            totals.update(marks)
            print(f"{bug.trainer} {bug.layout} {bug.name}: {', '.join(marks)}", flush=True)
            if args.verbose:
                print(report, flush=True)
    print(f"Of {len(bugs)} bugs:", ", ".join(f"{count} {mark}" for mark, count in totals.items()))


if __name__ == "__main__":
    main(parser.parse_args())
