"""Count false alarms in honest runs of watched commands, at Adam's usual eps.

    python benchmarks/command_campaign.py WORK [--goldens 20] [--first-seed 0] [--steps 10] [--workers 1]

Each golden is recorded from tests/scripts/loop.py with its own seed, width, activation, optimizer and clipping,
from a model built on the meta device, a network with batch norm, a trainer that must be fed, or the Trainer. Ten other
layouts, precisions and initialisations of the same training are then verified against it. One in a low precision
makes two runs, the second lifted to fp32.
"""

import json
import multiprocessing
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
from warm_launcher import TORCH, serve

import gradsnap

SCRIPTS = Path(__file__).resolve().parent.parent / "tests" / "scripts"
RUNS = 10
SPLITS = [(1, 2), (1, 4), (1, 16), (2, 1), (2, 2), (2, 8), (4, 1)]  # ranks and micro-batches, of 16 rows


def loop_commands(draw, seed):
    shared = [SCRIPTS / "loop.py", "--seed", seed, "--width", draw.choice([16, 32, 64, 128])]
    shared += ["--activation", draw.choice(["gelu", "relu", "silu"]), "--clip", draw.choice([0, 0.1, 10])]
    shared += ["--experts", draw.choice([0, 0, 4])]
    optimizer = draw.choice(["adamw", "adamw", "adamw", "two"])
    yield 1, [*shared, "--optimizer", optimizer]
    for number in range(RUNS):
        ranks, parts = draw.choice(SPLITS)
        precision = "fp32" if number < 6 else draw.choice(["bf16-mixed", "bf16-mixed", "fp16-mixed", "bf16"])
        # A gradient scaler and the CPU's fused Adam take no DTensor.
        wrap = draw.choice(["ddp", "fsdp2"]) if precision != "fp16-mixed" else "ddp"
        kernel = draw.choice(["adamw", "fused"]) if (optimizer, wrap) == ("adamw", "ddp") else optimizer
        own = [
            "--batch",
            16 // ranks // parts,
            "--accumulate",
            parts,
            "--precision",
            precision,
            "--wrap",
            wrap,
        ]
        yield (
            ranks,
            [*shared, *own, "--optimizer", kernel, "--init-seed", seed + number % 2 * (1000 + number)],
        )


def meta_commands(draw):
    """A model that is built on the meta device, and initialised once it is sharded."""
    shared = [SCRIPTS / "settings.py", *(word for word in ("fast", "ema", "acting") if draw.random() < 0.6)]
    yield 1, [*shared, draw.choice(["bf16", "fp32"])]
    for _ in range(RUNS):
        ranks, words = draw.choice([1, 2, 4]), ["fused_dropout", "in_groups", "other_seed"]
        own = [word for word in words if draw.random() < 0.5]
        yield ranks, [*shared, *own, draw.choice(["fp32", "bf16", "masters"])]


def convnet_commands(draw, seed):
    yield 1, [SCRIPTS / "convnet.py", seed]
    for _ in range(RUNS):
        words = [word for word in ("other_seed", "channels_last", "fused", "bf16") if draw.random() < 0.5]
        yield 1, [SCRIPTS / "convnet.py", seed, *words]


def fed_commands(draw):
    pattern, *words = draw.choice(
        ["stream", "masked", "masked packed positions", "diffusion recompute"]
    ).split()
    parts = draw.choice([1, 2])
    yield 1, [SCRIPTS / "loaders.py", pattern, 16 // parts, parts, *words]
    for _ in range(RUNS):
        ranks, parts = draw.choice(SPLITS)
        own = ["prefetch"] if draw.random() < 0.5 else []
        yield ranks, [SCRIPTS / "loaders.py", pattern, 16 // ranks // parts, parts, *words, *own]


def trainer_commands(draw, seed, work, steps):
    shared = [SCRIPTS / "with_trainer.py", "--output_dir", work / "out", "--seed", seed]
    shared += ["--max_steps", max(20, steps)]
    yield 1, [*shared, "--per_device_train_batch_size", 16]
    for number in range(RUNS):
        ranks, parts = draw.choice(SPLITS)
        own = ["--per_device_train_batch_size", 16 // ranks // parts, "--gradient_accumulation_steps", parts]
        own += ["--optim", draw.choice(["adamw_torch", "adamw_torch_fused"]), "--bf16", number >= 6]
        yield ranks, [*shared, *own, "--gradient_checkpointing", draw.random() < 0.5]


def run_golden(launcher, work, seed, steps):
    draw, rows = random.Random(seed), []
    kinds = {
        3: trainer_commands(draw, seed, work, steps),
        5: meta_commands(draw),
        6: convnet_commands(draw, seed),
        7: fed_commands(draw),
    }
    commands = kinds.get(seed % 8, loop_commands(draw, seed))
    ranks, words = next(commands)
    golden = gradsnap.record(work / str(seed), command=[*launcher, ranks, *words], steps=steps, force=True)
    runs = (
        (r, w, report) for r, w in commands for report in gradsnap.verify(golden, command=[*launcher, r, *w])
    )
    for ranks, words, report in runs:
        checks = [(check.usage, check.name) for check in report.checks]
        checks += [
            (tensor.usage, f"{tensor.name} {tensor.worst.name}") for tensor in report.tensors if tensor.worst
        ]
        usage, tightest = max(checks, default=(0, report.reason))
        run = f"{ranks} {Path(words[0]).name} {' '.join(map(str, words[1:]))}"
        rows.append(
            {
                "verdict": report.verdict,
                "dtype": report.dtype,
                "usage": usage,
                "tightest": tightest,
                "run": run,
                "report": "" if report.passed else str(report)[:1500],
            }
        )
        print(json.dumps(rows[-1]), flush=True)
    return rows


@click.command(help=__doc__)
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--goldens", default=20)
@click.option("--first-seed", default=0)
@click.option("--steps", default=10)
@click.option("--workers", default=1)
def main(work, goldens, first_seed, steps, workers):
    with (
        serve([*TORCH, "transformers.trainer", "transformers.models.llama.modeling_llama"]) as on,
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,
    ):
        seeds = range(first_seed, first_seed + goldens)
        futures = [pool.submit(run_golden, on(0)[:-1], work.resolve(), seed, steps) for seed in seeds]
        rows = [row for future in futures for row in future.result()]
    verdicts = [row["verdict"] for row in rows]
    print(f"{len(rows)} runs: {verdicts.count('fail')} false alarms, {verdicts.count('error')} could not run")
    for dtype in sorted({row["dtype"] for row in rows}):
        usages = [row["usage"] for row in rows if row["dtype"] == dtype]
        print(
            f"{dtype}: {len(usages)} runs use a median of {statistics.median(usages):.2f} of their tightest "
            f"limit, at most {max(usages):.2f}"
        )


if __name__ == "__main__":
    main()
