"""A regression that knows nothing of gradsnap: flat_stacks.py plain|fsdp1|zero1|zero2|zero3"""

import sys

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

stack = sys.argv[1]
torch.manual_seed(0)
model, rows = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)), torch.randn(8, 16)
optimizer, backward = torch.optim.AdamW(model.parameters()), torch.Tensor.backward
if stack != "plain":
    torch.distributed.init_process_group("gloo")
if stack == "fsdp1":
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
elif stack != "plain":
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    zero = {"stage": int(stack[-1]), "reduce_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
    model = optimizer = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    backward = model.backward
for _ in range(3):
    backward(model(rows).square().mean())
    optimizer.step()
    optimizer.zero_grad()
