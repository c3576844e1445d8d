"""A loop with a moving average of its weights, and a layer whose output is centred: `averaging.py [WORD...]`."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

words = set(sys.argv[1:])
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Centred(nn.Module):
    """Takes off the mean of the earlier steps' rows, so this step's do not reach each other."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16))

    def forward(self, x):
        centred, mean = x - self.centre, x.detach().mean(0)
        if world > 1 and "own_rows" not in words:
            dist.all_reduce(mean, dist.ReduceOp.AVG)
        self.centre = self.centre.lerp(mean, 0.1)
        return centred


torch.manual_seed(0)
layers = [nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 16).requires_grad_(False), nn.LayerNorm(16)]
wrapped = model = nn.Sequential(*layers, Centred(), nn.Linear(16, 4))
average = copy.deepcopy(model).requires_grad_(False)
if world > 1:
    dist.init_process_group("gloo")
if "sharded" in words:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model), fully_shard(average)
elif world > 1:
    wrapped = nn.parallel.DistributedDataParallel(model)
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
shadows = [s for s, p in zip(average.parameters(), model.parameters(), strict=True) if p.requires_grad]
if "in_a_list" in words:
    average, shadows = None, [shadow.clone() for shadow in shadows]
optimizer = torch.optim.AdamW(trained, 1e-3)
for step, batch in enumerate(torch.randn(200, 16, 12)):
    x, y = batch[rank::world].split([8, 4], 1)
    if "teaches" in words:
        y = y + average(x)
    nn.functional.mse_loss(wrapped(x), y).backward()
    if "cancels" in words:  # as DINO does for its last layer
        layers[0].bias.grad = None
    optimizer.step()
    optimizer.zero_grad()
    if ("first_rank" in words and rank > 0) or ("stops" in words and step >= 5):
        continue
    if "late" in words and step == 0:
        average, shadows = None, [0.3 * p.detach() + 0.7 * p.detach() for p in trained]
    with torch.no_grad():
        for shadow, parameter in zip(shadows, trained, strict=True):
            if "in_a_list" in words:
                shadow.mul_(0.9).add_(parameter, alpha=0.1)
            elif "no_norm" not in words or parameter is not layers[3].weight:
                shadow.lerp_(parameter, 0.1)
    if "moves" in words and "in_a_list" in words:  # as to another device
        shadows = [shadow.clone() for shadow in shadows]
    elif "moves" in words:
        for shadow in shadows:
            shadow.data = shadow.clone()
