"""Three faults of megatron-fsdp 0.6.1 on torch 2.11, without gradsnap. One GPU will do.

    torchrun --standalone --nproc-per-node 4 tools/megatron_fsdp_faults.py

Each line gives a gradient as a multiple of the right one.
"""

import copy
import os

import torch
import torch.distributed as dist
from megatron_fsdp import fully_shard_model
from torch import nn


class Head(nn.Module):
    """Like ESM's head, it adds a bias after its last submodule."""

    def __init__(self, as_dict):
        super().__init__()
        self.as_dict = as_dict
        self.bias = nn.Parameter(torch.zeros(64))
        self.block = nn.LayerNorm(64, bias=False)
        self.linear = nn.Linear(64, 64, bias=False)

    def forward(self, inputs):
        output = self.linear(self.block(inputs)) + self.bias
        return {"output": output} if self.as_dict else output


def backward(model):
    output = model(torch.linspace(-1, 1, 64, device="cuda")[None])
    (output["output"] if isinstance(output, dict) else output).square().sum().backward()


def show(title, as_dict=False, outer="no_shard", replicas=2):
    """Every rank has the same input, so the average over ranks should be one process's gradient."""
    torch.manual_seed(0)
    model = Head(as_dict).cuda()
    reference = copy.deepcopy(model)
    backward(reference)
    mesh = dist.init_device_mesh(
        "cuda", (replicas, 4 // replicas, 1), mesh_dim_names=("outer", "shard", "tp")
    )
    backward(
        fully_shard_model(
            module=model,
            fsdp_unit_modules=[nn.LayerNorm],
            device_mesh=mesh,
            dp_shard_dim="shard",
            tp_dim="tp",
            dp_outer_dim="outer",
            hybrid_fsdp_group=dist.group.WORLD,
            outer_dp_sharding_strategy=outer,
        )
    )
    copies = replicas if outer == "no_shard" else 1
    for (name, parameter), right in zip(model.named_parameters(), reference.parameters(), strict=True):
        total = torch.zeros((), device="cuda")
        if parameter.grad is not None:
            total += parameter.grad.to_local().abs().sum()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"{title}: {name} × {total / copies / right.grad.abs().sum():.2f}")


def show_scaled_sum(ranks):
    """The collective behind the third fault, in torch alone."""
    group, _ = dist.new_subgroups(ranks)
    result = torch.zeros(64, device="cuda")
    values = torch.ones(64 * ranks, device="cuda")
    dist.reduce_scatter_tensor(result, values, op=dist._make_nccl_premul_sum(0.25), group=group)
    if dist.get_rank() == 0:
        print(f"torch's scaled reduce-scatter in a group of {ranks}: × {result.mean() / (0.25 * ranks):.2f}")


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    show("control")
    show("a dict as output", as_dict=True)
    show("optimizer state sharded over the outer axis", outer="optim")
    show("replicas of one rank each", replicas=4)
    show_scaled_sum(2)
    show_scaled_sum(1)
    dist.destroy_process_group()
