"""Golden.check on a Megatron-FSDP model that the user wrapped. This file is also the script that the ranks run."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import gradsnap


def check_on_rank(path):
    from megatron_fsdp import fully_shard

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ.update(
        NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
    )  # one GPU will do
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    golden = gradsnap.load(path)
    model = golden.build_model(device="cuda")
    model, _ = fully_shard(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        fsdp_unit_modules=[type(model.model.layers[0])],
        device_mesh=dist.init_device_mesh("cuda", (size, 1), mesh_dim_names=("dp", "tp")),
        dp_shard_dim="dp",
        tp_dim="tp",
    )
    batch = {name: values.cuda() for name, values in golden.batch(rank, size).items()}
    for rescale in (True, False):
        model.zero_grad_buffer()
        output = model(**batch)
        (golden.rescale_loss(output.loss) if rescale else output.loss).backward()
        report = golden.check(model, logits=output.logits)
        assert report.passed == rescale, report
    dist.destroy_process_group()


@pytest.mark.gpu("megatron_fsdp")
def test_it_passes_and_a_mean_of_means_fails():
    from support import LLAMA

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=3", __file__, LLAMA], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    check_on_rank(sys.argv[1])
