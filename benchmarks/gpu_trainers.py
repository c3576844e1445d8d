"""Check real trainers, unedited, on one GPU: record each on one rank, and verify other layouts and some bugs.

    python benchmarks/gpu_trainers.py CHECKOUTS WORK [--only REGEX] [--ranks 16]

CHECKOUTS has `torchtitan` (v0.2.2), `megatron` (core_v0.16.1) and `bionemo` (the recipes' folder, at 3a9d005bf).
BioNeMo's ESM needs transformers 5.6, which is taken from the folder `transformers-5.6` there. A golden that WORK
already has is used again.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import click

LATE_BUG = Path(__file__).resolve().with_name("titan_late_bug.py")
TITAN = "-m torchtitan.train --job.config_file torchtitan/models/{}/train_configs/debug_model.toml"
TITAN += " --training.seq_len 256"
LLAMA, DEEPSEEK = TITAN.format("llama3"), TITAN.format("deepseek_v3")
HALF, PARALLEL = "--training.local_batch_size 4", "--parallelism."
GPT = (
    "pretrain_gpt.py --num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 128 "
    "--max-position-embeddings 128 --micro-batch-size 2 --global-batch-size 8 --train-iters 20 --lr 1e-3 --mock-data "
    "--tokenizer-type NullTokenizer --vocab-size 1023 --bf16 --position-embedding-type rope --eval-iters 0 "
    "--no-gradient-accumulation-fusion --no-masked-softmax-fusion --eval-interval 1000 --num-workers 0"
)
MOE = f"{GPT} --num-layers 2 --num-experts 4 --disable-bias-linear --moe-token-dispatcher-type alltoall"
TP, EP = "--tensor-model-parallel-size 2 --sequence-parallel", "--expert-model-parallel-size 2"
GRAPHS = "--te-rng-tracker --cuda-graph-impl"
SANITY = "use_torch_compile=false dataset.max_seq_length=256 dataset.micro_batch_size="
# megatron-fsdp 0.6.1 no longer takes these.
DROPPED = "preserve_fp32_weights grad_reduce_in_fp32 check_for_nan_in_grad calculate_per_token_loss"
MFSDP = " ".join(f"~fully_shard_kwargs.{name}" for name in [*DROPPED.split(), "average_in_collective"])
ESM = f"wandb_init_args.mode=disabled {SANITY}"
GENOME = (
    f"wandb.mode=disabled dataset.tokenizer_name_or_path=./tokenizers/nucleotide_fast_tokenizer {SANITY}4"
)


@dataclass
class Trainer:
    folder: str
    reference: str
    candidates: dict[str, tuple[int, str]]  # by name, the ranks and the script with its flags
    record_flags: str = ""
    environment: dict[str, str] = field(default_factory=dict)


def trainers(checkouts):
    one_connection = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    older = {"PYTHONPATH": f"{checkouts}/transformers-5.6:{os.environ.get('PYTHONPATH', '')}"}
    pp, long = f"{LLAMA} {PARALLEL}pipeline_parallel_degree", f"{LLAMA} --training.steps 100"
    return {
        "titan": Trainer("torchtitan", LLAMA, {
            "dp2": (2, f"{LLAMA} {HALF}"),
            "tp2": (2, f"{LLAMA} {PARALLEL}tensor_parallel_degree 2"),
            "cp2": (2, f"{LLAMA} {PARALLEL}context_parallel_degree 2"),
            "accumulation": (1, f"{LLAMA} {HALF} --training.global_batch_size 8"),
            "compiled": (1, f"{LLAMA} --compile.enable"),
            "pp2-interleaved": (2, f"{pp} 2"),
            "pp3": (3, f"{pp} 3 {PARALLEL}pipeline_parallel_schedule 1F1B"),
            "pp2-1f1b": (2, f"{pp} 2 {PARALLEL}pipeline_parallel_schedule 1F1B"),
            "dp2-tp2-pp2": (8, f"{pp} 2 {HALF} {PARALLEL}tensor_parallel_degree 2"),
        }),
        "titan100": Trainer("torchtitan", long, {
            "dp2-tp2": (4, f"{long} {HALF} {PARALLEL}tensor_parallel_degree 2"),
            "late-bug": (1, long.replace("-m torchtitan.train", str(LATE_BUG))),
        }, "--sketch --steps 100"),
        "deepseek": Trainer("torchtitan", DEEPSEEK, {
            "dp2": (2, f"{DEEPSEEK} {HALF}"),
            "ep2": (2, f"{DEEPSEEK} {HALF} {PARALLEL}expert_parallel_degree 2"),
        }),
        "gpt": Trainer("megatron", GPT, {
            "tp2": (2, f"{GPT} {TP}"),
            "init-std": (1, f"{GPT} --init-method-std 0.2"),
            "dropout": (1, f"{GPT} --hidden-dropout 0.5"),
            "rotary-base": (1, f"{GPT} --rotary-base 9000"),
            "fp8": (1, f"{GPT} --fp8-format hybrid"),
            "dp2": (2, f"{GPT} --use-distributed-optimizer"),
            "pp2": (2, f"{GPT} --pipeline-model-parallel-size 2"),
            "virtual": (2, f"{GPT} --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"),
            "cp2": (2, f"{GPT} --context-parallel-size 2"),
            "graphs-local": (1, f"{GPT} {GRAPHS} local"),
            "graphs-te": (1, f"{GPT} {GRAPHS} transformer_engine"),
            "graphs-full": (
                1, f"{GPT} {GRAPHS} local --cuda-graph-scope full_iteration --no-check-for-nan-in-loss-and-grad"
            ),
        }, environment=one_connection),
        "moe": Trainer("megatron", MOE, {
            "tp2-ep2": (4, f"{MOE} {TP} {EP}"),
            "ep2": (2, f"{MOE} {EP}"),
            "tp2": (2, f"{MOE} {TP}"),
        }, environment=one_connection),
        "esm2": Trainer("bionemo/esm2_native_te", f"train_ddp.py {ESM}8", {
            "fsdp2": (1, f"train_fsdp2.py {ESM}8"),
            "ddp2": (2, f"train_ddp.py {ESM}4"),
            "mfsdp": (1, f"train_mfsdp.py {ESM}8 {MFSDP}"),
        }, environment=older),
        "llama3": Trainer("bionemo/llama3_native_te", f"train_fsdp2.py {GENOME}", {
            "cp2": (2, f"train_fsdp2_cp.py {GENOME} cp_size=2"),
        }),
    }  # fmt: skip


def torchrun(ranks, script):
    launcher = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"
    return [sys.executable, *launcher.split(), *shlex.split(script)]


class Runner:
    """Lets only so many ranks run at once."""

    def __init__(self, checkouts, work, ranks):
        self.checkouts, self.work, self.free, self.changed = checkouts, work, ranks, threading.Condition()

    def snap(self, name, trainer, ranks, words):
        with self.changed:
            self.changed.wait_for(lambda: self.free > 0)
            self.free -= ranks
        start, environment = time.monotonic(), os.environ | trainer.environment
        with (self.work / f"{name}.log").open("w") as log:
            command = [sys.executable, "-m", "gradsnap", *map(str, words)]
            folder = self.checkouts / trainer.folder
            code = subprocess.call(command, cwd=folder, env=environment, stdout=log, stderr=log)
        with self.changed:
            self.free += ranks
            self.changed.notify_all()
        print(f"{name}: exit {code} in {time.monotonic() - start:.0f} s", flush=True)
        return code

    def check(self, name, trainer, candidates):
        golden, flags = self.work / name, trainer.record_flags.split()
        words = ["record", "--out", golden, *flags, "--", *torchrun(1, trainer.reference)]
        if golden.exists() or not self.snap(name, trainer, 4, words):
            with ThreadPoolExecutor(len(candidates) + 1) as pool:
                list(pool.map(lambda candidate: self.verify(name, trainer, candidate), candidates))

    def verify(self, name, trainer, candidate):
        (ranks, script), report = trainer.candidates[candidate], self.work / f"{name}.{candidate}.json"
        words = ["verify", self.work / name, "--json", report, "--", *torchrun(ranks, script)]
        self.snap(f"{name}.{candidate}", trainer, ranks, words)
        for run in json.loads(report.read_text())["runs"] if report.exists() else []:
            checks = [*run["checks"], *(check for tensor in run["tensors"] for check in tensor["checks"])]
            usage = max((float(c["value"]) / float(c["limit"]) for c in checks if c["limit"]), default=0)
            causes = [cause["cause"] for cause in run["diagnosis"]]
            figures = f"used {usage:.2f}, catches {run['detectable_scale_error']}"
            print(f"  {name}.{candidate} {run['dtype']}: {run['verdict']}, {figures} {causes}", flush=True)


@click.command(help=__doc__)
@click.argument("checkouts", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("work", type=click.Path(resolve_path=True, path_type=Path))
@click.option("--only", default="", help="Names such as gpt.tp2. One such as gpt$ only records.")
@click.option("--ranks", default=16)
def main(checkouts, work, only, ranks):
    work.mkdir(parents=True, exist_ok=True)
    runner, every = Runner(checkouts, work, ranks), trainers(checkouts)
    with ThreadPoolExecutor(len(every)) as pool:
        checks = []
        for name, trainer in every.items():
            candidates = [each for each in trainer.candidates if re.search(only, f"{name}.{each}")]
            if candidates or re.search(only, name):
                checks.append(pool.submit(runner.check, name, trainer, candidates))
    for check in checks:
        check.result()


if __name__ == "__main__":
    main()
