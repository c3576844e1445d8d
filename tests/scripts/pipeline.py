"""One rank, or two stages of torch's pipelining. `unscaled` sums the micro-batches, which is a bug."""

import os
import sys

import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def mean_loss(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 50))
if world > 1:
    torch.distributed.init_process_group("gloo")
    for other in (0, 1) if rank else (2, 3):
        model[other] = nn.Identity()
    stage = PipelineStage(model, rank, world, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, mean_loss, scale_grads="unscaled" not in sys.argv)
optimizer, rows = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(1)
while True:
    ids, labels = torch.randint(50, (2, 16, 8), generator=rows)
    if world == 1:
        mean_loss(model(ids), labels).backward()
    elif rank == 0:
        schedule.step(ids)
    else:
        schedule.step(target=labels)
    optimizer.step()
    optimizer.zero_grad()
