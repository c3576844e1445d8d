"""Time one `snap verify` of a matrix against one torchrun for each of its runs.

    python benchmarks/bench_matrix.py GOLDEN --nproc 2 --backend eager,sdpa [--device cuda]

Each baseline run computes a DDP reference and the candidate, and calls `assert_close`.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import time

import click

STRATEGIES, DTYPES = ("ddp", "fsdp2"), {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def baseline_rank(golden_path, device, strategy, backend, dtype):
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.nn.attention import SDPBackend, sdpa_kernel

    import gradsnap

    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    golden = gradsnap.load(golden_path)  # only for its weights and batch
    batch = {name: values.to(device) for name, values in golden.batch().items()}

    def gradients(strategy, backend):
        model = golden.build_model(
            dtype=getattr(torch, DTYPES[dtype]), device=device, attention=backend.split(":")[0]
        )
        if strategy == "fsdp2":
            wrapped = fully_shard(model, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))
        else:
            wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        with sdpa_kernel(SDPBackend.MATH) if backend == "sdpa:math" else contextlib.nullcontext():
            wrapped(**batch).loss.backward()
        found = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
        return [gradient.full_tensor() if strategy == "fsdp2" else gradient for gradient in found]

    # Only its time matters here: in low precision it rejects honest runs.
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(gradients(strategy, backend), gradients("ddp", "eager"))
    dist.destroy_process_group()


def timed(*command):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start


@click.command(help=__doc__)
@click.argument("golden")
@click.option("--nproc", default=2)
@click.option("--backend", default="eager,sdpa")
@click.option("--device", default="cpu")
@click.option("--every", default=1, help="Time only every Nth baseline run, and scale up.")
def main(golden, nproc, backend, device, every):
    runs = list(itertools.product(STRATEGIES, backend.split(","), DTYPES))
    axes = ["--strategy", ",".join(STRATEGIES), "--backend", backend, "--dtype", ",".join(DTYPES)]
    ours = timed("-m", "gradsnap", "verify", golden, "--nproc", nproc, "--device", device, *axes)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={nproc}",
    ]
    times = [timed(*torchrun, __file__, golden, device, *run) for run in runs[::every]]
    baseline = sum(times) / len(times) * len(runs)
    print(
        f"{len(runs)} runs: gradsnap {ours:.1f} s, baseline {baseline:.1f} s ({len(times)} timed); "
        f"ratio {baseline / ours:.1f}"
    )


if __name__ == "__main__":
    baseline_rank(*sys.argv[1:]) if "LOCAL_RANK" in os.environ else main()
