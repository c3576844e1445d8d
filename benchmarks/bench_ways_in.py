"""Count the bugs that each way in catches, and the modules that it names.

    python benchmarks/bench_ways_in.py WORK [--precision fp32] [--precision bf16] [--way command] [--bug NAME]

Each bug of fault_catalog.py that can be written as a plain script goes through the built-in step, a loop and a
command, and so does the correct twin of each layout. Goldens are kept in WORK.
"""

from pathlib import Path

import click
from ways_in import FAULTS, WAYS, trial_of, ways_in


def _outcome(ways, way, trial):
    report = ways.run(way, trial)[-1]
    causes = ", ".join(cause.cause for cause in report.diagnosis)
    print(way, trial, report.verdict, report.first_step, causes, report.first_module, flush=True)
    if report.verdict != ("fail" if trial.bug else "pass"):
        print(report, flush=True)
    return report


def _figures(ways, way, faults, precision):
    trials = [trial_of(f, next(dtype for dtype in f.dtypes if dtype.startswith(precision))) for f in faults]
    twins = list(dict.fromkeys(trial.twin() for trial in trials))
    if way == "loop":
        ways.run_loops([*trials, *twins])
    reports = [_outcome(ways, way, trial) for trial in trials]
    caught = [(f, r.first_module) for f, r in zip(faults, reports, strict=True) if r.verdict == "fail"]
    named = sum(fault.module is not None and module == fault.module for fault, module in caught)
    return [
        f"{len(caught)} of {len(faults)}",
        f"{named} of {sum(fault.module is not None for fault in faults)}",
        sum(fault.is_wrong_module(module) for fault, module in caught),
        f"{sum(_outcome(ways, way, twin).passed for twin in twins)} of {len(twins)}",
    ]


@click.command(help=__doc__)
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--precision", type=click.Choice(["fp32", "bf16"]), multiple=True, default=["fp32", "bf16"])
@click.option("--way", type=click.Choice(WAYS), multiple=True, default=WAYS)
@click.option("--bug", type=click.Choice([fault.name for fault in FAULTS]), multiple=True, metavar="NAME")
def main(work, precision, way, bug):
    work.mkdir(parents=True, exist_ok=True)
    faults = [fault for fault in FAULTS if fault.name in bug or not bug]
    with ways_in(work, calibrate="fp32,bf16") as ways:
        rows = [[one, name, *_figures(ways, one, faults, name)] for name in precision for one in way]
    heads = ["way in", "precision", "bugs caught", "right module", "wrong module", "correct twins that pass"]
    for row in (heads, ["---"] * len(heads), *rows):
        print(f"| {' | '.join(map(str, row))} |")


if __name__ == "__main__":
    main()
