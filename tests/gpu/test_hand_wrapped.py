"""Golden.check on a Megatron-FSDP model that the user wrapped. This file is also the script that the ranks run."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import gradsnap
from gradsnap.environment import package_version
from gradsnap.sources.builtin.strategies.mfsdp import known_faults


def check(path, layers, rescale=True, **options):
    from megatron_fsdp import fully_shard

    rank, size = dist.get_rank(), dist.get_world_size()
    golden = gradsnap.load(path)
    model = golden.build_model(device="cuda")
    model, _ = fully_shard(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        fsdp_unit_modules=[type(model.get_submodule(layers)[0])],
        device_mesh=dist.init_device_mesh("cuda", (size, 1), mesh_dim_names=("dp", "tp")),
        dp_shard_dim="dp",
        tp_dim="tp",
    )
    batch = {name: values.cuda() for name, values in golden.batch(rank, size).items()}
    model.zero_grad_buffer()
    loss, logits = model(**batch, **options)[:2]
    (golden.rescale_loss(loss) if rescale else loss).backward()
    return golden.check(model, logits=logits)


def check_on_rank(llama, esm):
    rank = int(os.environ["RANK"])
    # One GPU will do.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    check(llama, "model.layers").raise_for_failure()
    assert check(llama, "model.layers", rescale=False).verdict == "fail"
    check(esm, "esm.encoder.layer", return_dict=False).raise_for_failure()
    if "dict" in known_faults(package_version("megatron-fsdp")):
        assert check(esm, "esm.encoder.layer").verdict == "fail"
    dist.destroy_process_group()


@pytest.mark.gpu("megatron_fsdp")
def test_it_passes_but_not_with_a_mean_of_means_or_esms_dict_output():
    from support import ESM, LLAMA

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=3", __file__, LLAMA, ESM], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    check_on_rank(*sys.argv[1:])
