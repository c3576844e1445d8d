"""Look for false alarms in many honest runs on the CPU.

    python benchmarks/campaign.py OUT.jsonl [--runs 10000] [--first-seed 0] [--workers N] [--deadline SECONDS]
    python benchmarks/campaign.py OUT.jsonl --first-seed SEED --only RUN

A seed fixes one golden and the runs against it. The campaign is the first runs that could be made, in the
order of their seeds, however many workers there are. It exits with 1 on an alarm, and with 2 if cut short.
"""

import os

# Before torch loads. Ranks inherit these too.
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import functools
import json
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import campaign_cases
import click
import torch
import transformers
from architectures import CONFIGS, write_config

import gradsnap
from gradsnap.golden.parsing import read_manifest
from gradsnap.judge.rules import Rule
from gradsnap.sources.builtin.matrix import describe_run, expand
from gradsnap.sources.builtin.recording.recorder import record_into
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.builtin.verify_run import verify_run

RUNS_PER_SEED = 20
CASES = {case.__name__: case for case in campaign_cases.CASES}
EXPERTS = ("mixtral", "qwen3_moe")
DTYPES = {"fp32": 4, "bf16": 2, "bf16-mixed": 2, "fp16": 1, "fp16-mixed": 1}  # with their shares
NO_TP_PLAN = ("gpt2", "opt", "phi3", "gpt_neox", "modernbert", "roberta", *EXPERTS)


def plan(seed):
    """The golden's settings, and each run's. No two runs are the same."""
    draw = random.Random(seed)
    is_case = draw.random() < 0.5
    name = draw.choice([*CASES] if is_case else [*CONFIGS, *EXPERTS])
    golden = {"name": name, "steps": 2 if not is_case and draw.random() < 0.06 else None}
    if not is_case:
        golden |= {"rows": draw.choice([5, 7, 11]), "max_length": draw.choice([19, 25, 33])}
    # Without fp32 masters, nothing after the first backward pass is judged.
    unjudged = ("bf16", "fp16") if golden["steps"] else ()
    dtypes = {dtype: share for dtype, share in DTYPES.items() if dtype not in unjudged}
    strategies = ["ddp", "fsdp2"] + ([] if is_case else ["cp"] + ["tp"] * (name not in NO_TP_PLAN))
    strategy = draw.choice(strategies + ["ep"] * (name in EXPERTS)) if draw.random() < 0.1 else None
    runs = []
    while len(runs) < RUNS_PER_SEED:
        run = {
            "dtype": draw.choices([*dtypes], [*dtypes.values()])[0],
            "accumulate": draw.choice([1, 1, 2, 3, 4]),
        }
        if not is_case:
            # SDPA cannot soft-cap, so it is no honest run of Gemma 2.
            run["backend"] = "eager" if name == "gemma2" else draw.choice(["eager", "sdpa"])
        if strategy and len(runs) < 3:
            # They differ only in dtype, so that one pair of ranks can make them all.
            run = (runs[0] if runs else run) | {"dtype": run["dtype"], "strategy": strategy, "nproc": 2}
        else:
            run["onednn"] = draw.random() < 0.5
            if not golden["steps"] and "fp16" not in run["dtype"] and draw.random() < 0.3:
                run["own_loop"] = True  # in a mixture of experts, with free routing
            elif not is_case:
                run |= {"layout": draw.choice(["padded", "packed"]), "checkpointing": draw.random() < 0.1}
                # In transformers 5.17, OPT's packed documents attend to each other, so that run rightly fails.
                run["layout"] = "padded" if name == "opt" else run["layout"]
        runs += [run] * (run not in runs)
    return golden, runs


def record(folder, seed, name, **options):
    """In this process, where `gradsnap.record` would start one."""
    if name in CASES:
        options["case"] = CASES[name](seed)
    else:
        depth = "n_layer" if name == "gpt2" else "num_hidden_layers"
        options["model"] = str(write_config(folder.with_name("config"), name, **{depth: 2}))
    folder.mkdir()
    record_into(Request(seed=seed, calibrate="bf16,fp16", **options), folder, "cpu", lambda text: None)


def own_loop(folder, name, dtype, accumulate, backend=None):
    case, low = CASES[name]() if name in CASES else None, dtype.startswith("bf16")
    golden, weights = gradsnap.load(folder, case=case), torch.bfloat16 if dtype == "bf16" else torch.float32
    model = golden.build_model(dtype=weights, attention=backend)
    if name in EXPERTS:  # a copy that never met load_weights
        state, options = model.state_dict(), {"dtype": weights, "attn_implementation": backend}
        model = transformers.AutoModelForCausalLM.from_config(model.config, **options).train()
        model.load_state_dict(state)
    batch, total = golden.batch(), 0.0
    for part in range(accumulate):
        rows = {key: values[part::accumulate] for key, values in batch.items()}
        rows = {key: v.to(weights) if v.is_floating_point() else v for key, v in rows.items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=low and weights == torch.float32):
            loss = case.loss(model, rows)[0] if case else token_loss(model, rows)
        loss = golden.rescale_loss(loss, rows)
        loss.backward()
        total += loss.item()
    return golden.check(model, loss=total, dtype=dtype)


def token_loss(model, rows):
    """In fp32, which a masked model's own loss is not."""
    logits, labels = model(rows["input_ids"], attention_mask=rows["attention_mask"]).logits, rows["labels"]
    if "MaskedLM" not in type(model).__name__:
        logits, labels = logits[:, :-1], labels[:, 1:]
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


manifest_of = functools.lru_cache(maxsize=1)(read_manifest)


def case_option(name):
    return {"case": f"{campaign_cases.__file__}:{name}"} if name in CASES else {}


@functools.lru_cache(maxsize=1)
def on_ranks(folder, name, dtypes, **options):
    reports = gradsnap.verify(folder, device="cpu", timeout=120, dtype=dtypes, **options, **case_option(name))
    return {report.dtype: report for report in reports}


def make(folder, name, run, rank_dtypes):
    options, case = {k: v for k, v in run.items() if k not in ("onednn", "own_loop")}, case_option(name)
    if "strategy" in run:
        dtype = options.pop("dtype")
        return on_ranks(folder, name, rank_dtypes, **options)[dtype]
    with torch.backends.mkldnn.flags(enabled=run["onednn"]):
        if "own_loop" in run:
            return own_loop(folder, name, **options)
        manifest = manifest_of(folder)
        (spec,), _ = expand(str(folder), manifest.task.default_backend, options | case | {"device": "cpu"})
        return verify_run((spec, folder, manifest.digest, describe_run(spec, []), Rule(), None))


def findings(report):
    checks = [(check.usage, check.name, check.name) for check in report.checks]
    checks += [(check.usage, tensor.name, check.name) for tensor in report.tensors for check in tensor.checks]
    usage, tensor, check = max(checks, default=(None, None, None))
    found = {
        "verdict": report.verdict,
        "usage": usage and float(f"{usage:.4g}"),
        "tensor": tensor,
        "check": check,
    }
    return found | ({} if report.passed else {"report": str(report)[:1500]})


def rows_of(scratch, only, seed):
    (golden, runs), rows, started = plan(seed), [], time.process_time()
    folder, problem = Path(scratch, str(seed), "golden"), None
    rank_dtypes = tuple(run["dtype"] for run in runs if "strategy" in run)
    folder.parent.mkdir()
    try:
        record(folder, seed, **golden)
    except Exception as error:
        problem = f"recording: {error!r}"
    for number, run in enumerate(runs):
        if only not in (None, number):
            continue
        try:
            found = (
                {"verdict": "error", "report": problem}
                if problem
                else findings(make(folder, golden["name"], run, rank_dtypes))
            )
        except Exception as error:
            found = {"verdict": "error", "report": repr(error)[:1500]}
        rows.append({"seed": seed, "run": number, **golden, **run, **found})
    shutil.rmtree(folder.parent)
    return rows, time.process_time() - started


def kind_of(row):
    routing = "free routing" if "own_loop" in row else "replayed routing"
    return "kinked case" if row["name"] in CASES else routing if row["name"] in EXPERTS else "dense model"


def summarise(made, unmade, seconds):
    print("| runs | made | false alarms | median usage | most usage |\n| --- | --- | --- | --- | --- |")
    groups = {"all": made, "on 2 ranks": [row for row in made if "strategy" in row]}
    for label in (kind_of, lambda row: row["dtype"]):
        groups |= {name: [row for row in made if label(row) == name] for name in sorted({*map(label, made)})}
    for name, rows in groups.items():
        if usages := sorted(row["usage"] for row in rows):
            alarms = sum(row["verdict"] == "fail" for row in rows)
            print(f"| {name} | {len(rows)} | {alarms} | {usages[len(usages) // 2]:.2f} | {usages[-1]:.2f} |")
    seeds = sorted({row["seed"] for row in made + unmade})
    print(
        f"\n{len(seeds)} goldens, seeds {seeds[:1]} to {seeds[-1:]}; {seconds / max(1, len(made)):.2f} s a run, "
        "of the workers' own CPU time."
    )
    print(
        f"torch {torch.__version__}, transformers {transformers.__version__}. {len(unmade)} runs could not be made."
    )
    for (name, why), count in Counter((row["name"], row["report"][-200:]) for row in unmade).most_common(10):
        print(f"  {count} × {name}: {why}")
    for row in [row for row in made if row["verdict"] == "fail"][:40]:
        settings = " ".join(f"{key}={value}" for key, value in row.items() if key != "report")
        print(f"ALARM --first-seed {row['seed']} --only {row['run']}: {settings}")


@click.command(help=__doc__)
@click.argument("out", type=click.File("w"))
@click.option("--runs", default=10_000, type=click.IntRange(1))
@click.option("--first-seed", default=0, type=click.IntRange(0))
@click.option("--workers", default=len(os.sched_getaffinity(0)), type=click.IntRange(1))
@click.option("--deadline", type=float, help="Stop after this many seconds, and sum up what was run.")
@click.option(
    "--only", type=click.IntRange(0, RUNS_PER_SEED - 1), help="Make this one run of the first seed."
)
def main(out, runs, first_seed, workers, deadline, only):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    runs = runs if only is None else 1
    # Spare seeds make up for runs that cannot be made.
    seeds = range(first_seed, first_seed + (2 * runs // RUNS_PER_SEED + 1 if only is None else 1))
    end = deadline and time.monotonic() + deadline
    made, unmade, seconds = [], [], 0.0
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        multiprocessing.get_context("fork").Pool(min(workers, len(seeds))) as pool,
    ):
        results = pool.imap(functools.partial(rows_of, scratch, only), seeds)
        while len(made) < runs:
            try:
                rows, spent = results.next(end and max(0.0, end - time.monotonic()))
            except (StopIteration, multiprocessing.TimeoutError):
                break
            seconds += spent
            for row in rows:
                if len(made) < runs:
                    (made if row["verdict"] in ("pass", "fail") else unmade).append(row)
                    print(json.dumps(row), file=out, flush=True)
    summarise(made, unmade, seconds)
    if len(made) < runs:
        print(f"Only {len(made)} of {runs} runs were made.")
    sys.exit(1 if any(row["verdict"] == "fail" for row in made) else 2 * (len(made) < runs))


if __name__ == "__main__":
    main()
