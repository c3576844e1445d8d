"""Plant gross faults in real FP8 runs, and print which are caught. Needs a GPU and Transformer Engine.

python benchmarks/bench_fp8.py GOLDEN...
"""

import tempfile
from pathlib import Path

import click
from bench_verdict import saved_file
from safetensors.torch import load_file, save_file

import gradsnap
from gradsnap.api.diffing import diff_against
from gradsnap.judge.rules import Rule

RECIPES = ["delayed", "current", "block"]
# The part of a gradient's name that selects it, and its factor. The first spoils nothing, as a control.
FAULTS = {
    "all × 1": ("grad/", 1.0),
    "all × 2": ("grad/", 2.0),
    "all × 0.5": ("grad/", 0.5),
    "layer 2 zeroed": (".2.", 0.0),
}


def planted(golden):
    """For each recipe, the honest run's report, and the verdict on its results under each fault."""
    with tempfile.TemporaryDirectory() as scratch:
        for report in gradsnap.verify(golden, backend="te", dtype="fp8", fp8_recipe=RECIPES, save=scratch):
            tensors, verdicts = load_file(saved_file(report)), []
            for where, factor in FAULTS.values():
                spoilt = {key: v * factor if where in key else v for key, v in tensors.items()}
                save_file(spoilt, f"{scratch}/spoilt")
                verdicts.append(diff_against(str(golden), f"{scratch}/spoilt", "fp8", "cuda", Rule()).verdict)
            yield report, verdicts


@click.command(help=__doc__)
@click.argument("goldens", nargs=-1)
def main(goldens):
    print(f"| golden | recipe | honest | weak tensors | {' | '.join(FAULTS)} |\n{'| --- ' * 8}|")
    for golden in goldens:
        for recipe, (report, verdicts) in zip(RECIPES, planted(golden), strict=True):
            weak = f"{sum(tensor.status == 'weak' for tensor in report.tensors)} of {len(report.tensors)}"
            print(
                f"| {' | '.join([Path(golden).name, recipe, report.verdict, weak, *verdicts])} |", flush=True
            )


if __name__ == "__main__":
    main()
