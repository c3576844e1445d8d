"""Score the verdict on honest runs and on real bugs, beside the rules in use elsewhere.

    python benchmarks/bench_verdict.py run WORK [--device cuda] [--tuning] [--pretrained ID ...] [--shard I/N]
                                           [--sketch] [--widen N]
    python benchmarks/bench_verdict.py table WORK/*.jsonl

Goldens are always recorded on the CPU, and kept in WORK. Shards may run at once, in one WORK. Give each choice of
--sketch and --widen a WORK of its own. The tiny models' matrices are too small to be sketched unless widened.
"""

import fcntl
import json
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import click
from architectures import CONFIGS, write_config
from fault_catalog import CATALOG, GOLDENS, with_distinct_twins
from rival_rules import rival_verdicts

import gradsnap
from gradsnap.sources.builtin.matrix import split_list

# The constants in judge/tolerances.py were set on these, and on ESM-2 8M. The result is reported on the others.
TUNING = [(name, 0) for name in ("llama", "esm", "mixtral", "bert", "gpt2", "opt")]
HELD_OUT_ARCHITECTURES = "qwen2 qwen3 mistral gemma2 qwen3_moe olmo2 phi3 gpt_neox roberta modernbert"
HELD_OUT = [(name, seed) for seed in (1, 2) for name in HELD_OUT_ARCHITECTURES.split()]

CPU_MATRICES = [
    {"backend": "eager,sdpa", "dtype": "fp32,bf16,fp16,bf16-mixed,fp16-mixed"},
    {"accumulate": 4, "layout": "padded,packed", "dtype": "fp32,bf16"},
    {"strategy": "ddp,fsdp2", "nproc": 3, "dtype": "fp32,bf16,bf16-mixed,fp16"},
    {"strategy": "tp,cp,pp", "nproc": 2, "dtype": "fp32,bf16"},
]
GPU_MATRICES = [{"backend": "eager,sdpa", "dtype": "fp32,bf16,fp16,bf16-mixed,tf32"}]
# Small, since a CPU without bf16 instructions takes minutes over each run.
PRETRAINED_BATCH = {"rows": 5, "max_length": 21}
PRETRAINED_MATRICES = [
    {"backend": "eager,sdpa", "dtype": "fp32,bf16"},
    {"strategy": "fsdp2:2", "dtype": "fp32,bf16-mixed"},
]

RECORDING = {"sketch": False, "widen": 1}  # as `run` was asked


def _widened(architecture):
    times, config = RECORDING["widen"], CONFIGS[architecture]
    widths = ("hidden_size", "intermediate_size", "head_dim", "n_embd", "ffn_dim", "word_embed_proj_dim")
    changes = {name: config[name] * times for name in widths if name in config}
    return changes | {
        name: config[name] / times**0.5 for name in ("initializer_range", "init_std") if name in config
    }


def _recorded(folder, **options):
    """Shards share goldens, so the first to want one records it while the others wait."""
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            if options.get("model") in CONFIGS:
                options["model"] = write_config(
                    folder.parent / "configs" / folder.name, options["model"], **_widened(options["model"])
                )
            gradsnap.record(folder, device="cpu", sketch=RECORDING["sketch"], **options)
    return folder


def golden_for(work, name, seed, **options):
    folder = work / "-".join([name.replace("/", "-"), str(seed), *map(str, options.values())])
    return _recorded(folder, model=name, seed=seed, **options)


def fault_golden(work, kind, tuning, **options):
    source = {} if "case" in GOLDENS[kind] else {"model": "llama" if tuning else "qwen2"}
    seed = 0 if tuning else 1
    return _recorded(work / f"{kind}-{seed}", seed=seed, **source | GOLDENS[kind] | options)


def saved_file(report):
    return next(
        (note.split(" as ")[1][:-1] for note in report.notes if note.startswith("The candidate is saved")),
        None,
    )


def scored(golden, device, matrices, reference_options):
    """A row for each run that was made. The rivals' reference is one process in the same dtype."""
    with tempfile.TemporaryDirectory() as scratch:
        dtypes = [dtype for matrix in matrices for dtype in split_list("dtype", matrix["dtype"])]
        options = {"dtype": dtypes, "device": device, "save": f"{scratch}/reference", **reference_options}
        references = {report.dtype: saved_file(report) for report in gradsnap.verify(golden, **options)}
        for matrix in matrices:
            for report in gradsnap.verify(golden, device=device, save=scratch, **matrix):
                row = {
                    "id": report.id.removeprefix(f"{golden.parent}/"),
                    "verdict": report.verdict,
                    "dtype": report.dtype,
                }
                row |= {"device": device, "golden": golden.name, "reason": (report.reason or "")[:200]}
                if report.tensors:
                    # The rivals compare with a reference, so they must run with dropout off, as the run before did.
                    if "dropout" not in report.options:
                        rivals = rival_verdicts(saved_file(report), references[report.dtype], report.dtype)
                        Path(saved_file(report)).unlink()
                    checks = report.checks + [check for tensor in report.tensors for check in tensor.checks]
                    row |= {
                        "usage": max(check.usage for check in checks),
                        "tightest": max(report.tensors, key=lambda tensor: tensor.usage).name,
                        "causes": [cause.cause for cause in report.diagnosis],
                        "module": report.first_module,
                        "step": report.first_step,
                        "rivals": rivals,
                    }
                if "dropout" in report.options or "dropout" not in matrix:
                    yield row


def honest_rows(work, device, name, seed):
    matrices = GPU_MATRICES if device == "cuda" else PRETRAINED_MATRICES if "/" in name else CPU_MATRICES
    if name == "gemma2":  # SDPA cannot soft-cap, so it is no honest run of this model
        matrices = [matrix | {"backend": "eager"} for matrix in matrices]
    return scored(
        golden_for(work, name, seed, **(PRETRAINED_BATCH if "/" in name else {})), device, matrices, {}
    )


def fault_rows(work, device, fault, tuning):
    reference = {name: value for name, value in GOLDENS[fault.golden].items() if name == "case"}
    reference |= {"backend": "te"} if device == "cuda" else {}
    golden, dtypes = fault_golden(work, fault.golden, tuning), {"dtype": fault.dtypes}
    for row in scored(golden, device, [fault.arguments() | dtypes], reference):
        yield row | {"fault": fault.name}
    if fault in with_distinct_twins():
        yield from scored(golden, device, [fault.arguments(honest=True) | dtypes], reference)


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--device", default="cpu")
@click.option("--tuning", is_flag=True, help="Run the models that the constants were set on.")
@click.option("--part", type=click.Choice(["honest", "faults"]), multiple=True, default=["honest", "faults"])
@click.option("--pretrained", multiple=True, metavar="ID")
@click.option("--shard", default="0/1", help="Run every Nth model and bug, from the Ith: I/N.")
@click.option("--sketch", is_flag=True, help="Record sketched goldens.")
@click.option("--widen", default=1, help="Make the tiny models this many times as wide.")
def run(work, device, tuning, part, pretrained, shard, **recording):
    RECORDING.update(recording)
    work.mkdir(parents=True, exist_ok=True)
    index, count = map(int, shard.split("/"))
    models = [*((name, 1) for name in pretrained), *(TUNING if tuning else HELD_OUT)]
    faults = [fault for fault in CATALOG if (device == "cuda") == ("fp8" in fault.dtypes)]
    jobs = [partial(honest_rows, work, device, *model) for model in models if "honest" in part]
    jobs += [partial(fault_rows, work, device, fault, tuning) for fault in faults if "faults" in part]
    name = "-".join(["tuning" if tuning else "held-out", *part, device, str(index)])
    with (work / f"{name}.jsonl").open("w") as file:
        for row in (row for job in jobs[index::count] for row in job()):
            print(json.dumps(row), file=file, flush=True)
            print(
                row["verdict"],
                row.get("fault", row["id"]),
                f"{row.get('usage', 0):.2f}",
                row["reason"],
                flush=True,
            )


@main.command()
@click.argument("files", nargs=-1, type=click.File())
def table(files):
    rows = [json.loads(line) for file in files for line in file]
    made = [row for row in rows if "rivals" in row]
    honest, faulty = [row for row in made if "fault" not in row], [row for row in made if "fault" in row]
    columns = {
        "false alarms, CPU": [row for row in honest if row["device"] == "cpu"],
        "false alarms, GPU": [row for row in honest if row["device"] == "cuda"],
        "bugs caught, fp32": [row for row in faulty if row["dtype"] == "fp32"],
        "bugs caught, bf16": [row for row in faulty if row["dtype"].startswith("bf16")],
        "bugs caught, FP8": [row for row in faulty if row["dtype"] == "fp8"],
    }
    print(f"| rule | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    for rule in ("gradsnap", *made[0]["rivals"]):
        rejects = [
            [not row["rivals"].get(rule, row["verdict"] == "pass") for row in some]
            for some in columns.values()
        ]
        print(f"| {rule} | {' | '.join(f'{sum(some)} of {len(some)}' for some in rejects)} |")
    print(
        f"\n{len({row['golden'] for row in honest})} goldens; {len(rows) - len(made)} runs could not be made."
    )
    usages = sorted(row["usage"] for row in honest) or [0]
    print(
        f"Honest runs use a median of {usages[len(usages) // 2]:.2f} of their tightest limit, "
        f"and at most {usages[-1]:.2f}."
    )
    print("False alarms:", [row["id"] for row in honest if row["verdict"] != "pass"])
    print("Missed:", [(row["fault"], row["dtype"]) for row in faulty if row["verdict"] != "fail"])
    print(
        "Bugs that could not be run:", [row["id"] for row in rows if "fault" in row and "rivals" not in row]
    )
    _print_causes([row for row in faulty if row["verdict"] == "fail"])


def _print_causes(caught):
    faults, tallies = {fault.name: fault for fault in CATALOG}, {}
    print("\n| bug | dtype | causes given | wrong | first module |\n| --- | --- | --- | --- | --- |")
    for row in sorted(caught, key=lambda row: (row["fault"], row["dtype"])):
        fault, causes, module = faults[row["fault"]], row["causes"], row["module"]
        wrong, right = fault.wrong_causes(causes), fault.causes & set(causes)
        tallies.setdefault(row["dtype"].removesuffix("-mixed"), Counter()).update(
            {
                "caught": 1,
                "a right cause, and no wrong one": bool(right and not wrong),
                "a wrong cause": bool(wrong),
                "unknown": not right and not wrong,
                "has a module": fault.module is not None,
                "that module": fault.module is not None and module == fault.module,
                "a wrong module": fault.is_wrong_module(module),
            }
        )
        print(
            f"| {fault.name} | {row['dtype']} | {', '.join(causes)} | {', '.join(wrong)} | {module or ''} |"
        )
    heads = list(next(iter(tallies.values()), []))
    print(f"\n| dtype | {' | '.join(heads)} |\n{'| --- ' * (len(heads) + 1)}|")
    for dtype, tally in tallies.items():
        print(f"| {dtype} | {' | '.join(str(int(tally[head])) for head in heads)} |")


if __name__ == "__main__":
    main()
