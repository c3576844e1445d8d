"""A plain DDP loop.

torchrun --standalone --nproc-per-node 2 examples/torchrun_loop.py goldens/tiny-llama
"""

import sys

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradsnap

dist.init_process_group("gloo")
golden = gradsnap.load(sys.argv[1])
model = DistributedDataParallel(golden.build_model())

batch = golden.batch(dp_rank=dist.get_rank(), dp_size=dist.get_world_size())
output = model(**batch)
# The model's loss is a mean over this rank's targets, and ranks hold different numbers of them.
loss = golden.rescale_loss(output.loss)
loss.backward()

global_loss = loss.detach() / dist.get_world_size()
dist.all_reduce(global_loss)
report = golden.check(model, loss=global_loss, logits=output.logits)
if dist.get_rank() == 0:
    print(report)
dist.destroy_process_group()
report.raise_for_failure()
