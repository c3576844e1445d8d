"""Count the bugs that a command's check catches though gradsnap itself would mend them, or rounding would hide them.

    python benchmarks/bench_hidden_bugs.py WORK

Each is one word for tests/scripts/settings.py, and its correct twin is the same command without that word. Both run
with default settings, in each precision.
"""

from pathlib import Path
from typing import NamedTuple

import click
from warm_launcher import serve

import gradsnap

SCRIPT = Path(__file__).resolve().parent.parent / "tests" / "scripts" / "settings.py"


class Bug(NamedTuple):
    word: str
    cause: str
    phrase: str = ""  # of the cause's evidence
    ranks: int = 1
    reference: str = ""  # the words that the reference has too
    layout: str = ""  # and those that only the twin has too


BUGS = [
    Bug("not_loaded", "initialisation", "depend on no seed are not the golden's: loaded.weight"),
    Bug("lost_mask", "initialisation", "depend on no seed are not the golden's: mask"),
    Bug("nan", "initialisation", "NaN or infinity: layers.0.weight"),
    Bug("wide", "initialisation", "spread: 2 ×"),
    Bug("shifted", "initialisation", "mean: 0.0"),
    Bug("half_zero", "initialisation", "zeros: 50.0%"),
    Bug("same_layers", "initialisation", "it has the values of"),
    Bug("same_shards", "initialisation", "shards have the same values", ranks=2),
    Bug("wide_features", "initialisation", "features (spread: 10 ×"),
    Bug("own_features", "replicas", "values of buffer/features", ranks=2),
    Bug("beta2", "optimizer", "is 0.999, and the golden's is 0.95"),
    Bug("one_undecayed", "optimizer", "weight_decay for loaded.weight is 0,"),
    Bug("other_limit", "optimizer", "clipped to 0.02, and the golden's is 0.01"),
    Bug("unclipped", "optimizer", "the gradients are not clipped"),
    Bug("module_rate", "dropout", "at drop.p is 0.5, and the golden's is 0.1"),
    Bug("eval", "dropout", "eval mode"),
    Bug("call_rate", "dropout", "with the rate 0.3, and the golden's is 0.2"),
    Bug("more_dropout", "dropout", "with the rate 0.4, and the reference has none"),
    Bug("less_dropout", "dropout", "no dropout with the rate 0.2"),
    Bug("call_in_eval", "dropout", "called in eval mode"),
    Bug("other_decay", "average", reference="fast ema"),
    Bug("never_copied", "stale_state", reference="fast ema", layout="masters"),
    Bug("doubled", "loss", reference="by_hand"),
]


def _check(on, work, bug, words):
    """The first report that is no pass, or else the last."""
    golden = work / f"golden {bug.reference}".strip().replace(" ", "-")
    if not golden.exists():
        gradsnap.record(golden, command=on(1, SCRIPT, *bug.reference.split()))
    command = on(bug.ranks, SCRIPT, *f"{bug.reference} {bug.layout} {words}".split())
    reports = gradsnap.verify(golden, command=command)
    report = next((report for report in reports if not report.passed), reports[-1])
    print(
        *command[4:5], *command[6:], report.verdict, *(found.cause for found in report.diagnosis), flush=True
    )
    return report


@click.command(help=__doc__)
@click.argument("work", type=click.Path(resolve_path=True, path_type=Path))
def main(work):
    rows = [["weights", "bugs caught", "right cause", "correct twins that pass"], ["---"] * 4]
    twins = list(dict.fromkeys(bug._replace(word="", cause="", phrase="") for bug in BUGS))
    with serve() as on:
        for precision in ("fp32", "bf16"):
            words = f"{precision} other_seed"
            reports = [(bug, _check(on, work, bug, f"{words} {bug.word}")) for bug in BUGS]
            caught = [(bug, report) for bug, report in reports if report.verdict == "fail"]
            named = sum(report.diagnosis[0].cause == bug.cause for bug, report in caught)
            passed = sum(_check(on, work, twin, words).passed for twin in twins)
            rows.append([precision, f"{len(caught)} of {len(BUGS)}", named, f"{passed} of {len(twins)}"])
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


if __name__ == "__main__":
    main()
