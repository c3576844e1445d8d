"""Run the GPU matrix against goldens recorded on the CPU, and print the table that benchmarks/README.md sums up.

python benchmarks/gpu_matrix.py WORK [--jobs 4] [--only N,..]
"""

import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
from architectures import write_config

GOLDENS = Path(__file__).resolve().parent.parent / "goldens"
ESM2 = "facebook/esm2_t6_8M_UR50D"
RECORDED = {
    "esm2-8m": lambda work: ["--model", ESM2, "--device", "cpu"],
    "esm2-8m-te-layer": lambda work: ["--model", ESM2, "--backend", "te-layer", "--device", "cuda"],
    "llama-3-steps": lambda work: [
        "--model",
        write_config(work / "c" / "llama", "llama"),
        "--steps",
        3,
        "--device",
        "cpu",
    ],
    "llama3-rope": lambda work: [
        "--model",
        write_config(work / "c" / "rope", "llama", rope_parameters=_ROPE),
        "--device",
        "cpu",
    ],
    **{
        name: lambda work, name=name: ["--model", write_config(work / "c" / name, name), "--device", "cpu"]
        for name in ("mistral", "qwen2", "qwen3", "mixtral")
    },
}
_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
_ROPE["original_max_position_embeddings"] = 32
_BOTH, _ALL = "esm2-8m tiny-llama", "esm2-8m tiny-llama tiny-esm"
_LIST = "--mfsdp-output list"
_SHARDINGS = (
    "--strategy mfsdp --nproc 4 --backend sdpa,te --accumulate 2 "
    "--mfsdp-sharding no_shard,optim,optim_grads,hybrid,hybrid_optim"
)

# Each row is one `snap verify`. The slowest come first.
ROWS = [
    (_ALL, "--strategy ddp,fsdp2 --nproc 8 --dtype fp32,tf32,bf16,fp16"),
    (_BOTH, "--strategy ddp,fsdp2,mfsdp --nproc 1,2,3 --backend eager,sdpa,te --dtype fp32,bf16"),
    ("tiny-llama", "--strategy mfsdp --nproc 8 --backend te --dtype fp32,bf16"),
    ("esm2-8m", "--strategy mfsdp --nproc 8 --backend te --dtype fp32,bf16 --mfsdp-output unchanged,list"),
    ("esm2-8m", f"--strategy mfsdp --nproc 1,2,3 --backend eager,sdpa,te --dtype fp32,bf16 {_LIST}"),
    (_ALL, "--strategy ddp,fsdp2 --nproc 1,2 --dtype fp32,tf32,bf16,fp16,bf16-mixed,fp16-mixed"),
    ("tiny-llama", _SHARDINGS),
    ("tiny-esm", f"{_SHARDINGS} {_LIST}"),
    ("tiny-llama", "--strategy mfsdp --nproc 2 --mfsdp-sharding hybrid --dtype fp32,bf16"),
    (
        _BOTH,
        "--strategy ddp+cp:2,fsdp2+cp:2,mfsdp+cp:2 --nproc 4 --backend te --dtype bf16 "
        f"--layout packed --cp-comm p2p,a2a {_LIST}",
    ),
    (
        "tiny-llama",
        "--strategy ddp+cp:2,fsdp2+cp:2 --nproc 4 --backend te --dtype bf16 --cp-comm p2p,all_gather,a2a",
    ),
    (_BOTH, "--strategy tp,sp,pp --nproc 2 --backend sdpa,te --dtype fp32,bf16"),
    (_BOTH, "--layout packed --backend sdpa,te"),
    (_BOTH, "--layout packed --backend te:fused,te-layer --dtype bf16 --pack-tokens 500 --pack-multiple 8"),
    (_ALL, "--backend te --dtype fp8 --fp8-recipe delayed,current,block --layout padded,packed"),
    ("tiny-llama", "--backend te --strategy fsdp2,mfsdp,tp --nproc 2 --dtype bf16-mixed,fp8 --checkpointing"),
    ("mistral qwen2 qwen3 llama3-rope", "--backend te,te-layer --dtype fp32,bf16"),
    ("llama-3-steps", "--strategy fsdp2,mfsdp --nproc 2 --backend te --dtype fp32,bf16-mixed,fp8"),
    ("mixtral", "--strategy ep,cp --nproc 2 --dtype fp32,bf16"),
    ("tiny-llama", "--backend sdpa:math,sdpa:flash,sdpa:cudnn,sdpa:efficient,flex,te:unfused --dtype bf16"),
    ("tiny-llama", "--backend sdpa,te --compile"),
    ("esm2-8m", "--backend te-layer --dtype fp32,bf16"),
    ("esm2-8m-te-layer", f"--backend te-layer --strategy fsdp2,mfsdp --nproc 2 {_LIST}"),
]


def snap(log, *arguments):
    with log.open("w") as file:
        subprocess.run(
            [sys.executable, "-m", "gradsnap", *map(str, arguments)], stdout=file, stderr=subprocess.STDOUT
        )


def run_row(work, number, recordings):
    names, flags = ROWS[number]
    for name in recordings.keys() & names.split():
        recordings[name].result()
    goldens = [work / name if name in RECORDED else GOLDENS / name for name in names.split()]
    report = work / f"row{number}.json"
    report.unlink(missing_ok=True)
    snap(
        work / f"row{number}.log",
        "verify",
        *goldens,
        *flags.split(),
        "--require-gpus",
        1,
        "--timeout",
        120,
        "--json",
        report,
    )
    runs = json.loads(report.read_text())["runs"] if report.exists() else []
    verdicts = ", ".join(
        f"{count} {verdict}" for verdict, count in Counter(run["verdict"] for run in runs).items()
    )
    checks = [
        c for run in runs if run["verdict"] == "pass" for t in (run, *run["tensors"]) for c in t["checks"]
    ]
    usage = max((check["value"] / check["limit"] for check in checks if check["limit"]), default=0)
    return f"| {names.replace(' ', ', ')} | `{flags}` | {verdicts or 'no report'} | {usage:.2f} |"


@click.command(help=__doc__)
@click.argument("work", type=click.Path(path_type=Path))
@click.option("--jobs", default=4)
@click.option("--only", help="Row numbers, from 0.")
def main(work, jobs, only):
    work.mkdir(parents=True, exist_ok=True)
    numbers = [int(number) for number in only.split(",")] if only else range(len(ROWS))
    needed = {name for number in numbers for name in ROWS[number][0].split() if not (work / name).exists()}
    print("| goldens | `snap verify` flags | runs | most of a limit used |\n| --- | --- | --- | --- |")
    with ThreadPoolExecutor(2) as recorders, ThreadPoolExecutor(jobs) as pool:
        recordings = {
            name: recorders.submit(snap, work / f"{name}.log", "record", *flags(work), "--out", work / name)
            for name, flags in RECORDED.items()
            if name in needed
        }
        for line in pool.map(lambda number: run_row(work, number, recordings), numbers):
            print(line, flush=True)


if __name__ == "__main__":
    main()
