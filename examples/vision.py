"""An image classifier, recorded from a Case and checked under FSDP2.

snap record --case examples/vision.py:case --out goldens/vision
torchrun --standalone --nproc-per-node 2 examples/vision.py goldens/vision
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradsnap


def classifier():
    # Not BatchNorm: its statistics depend on which rows share a rank, so each split is another computation.
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.GELU()),
        nn.Sequential(nn.Conv2d(16, 32, 3, stride=2), nn.GroupNorm(4, 32), nn.GELU()),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
    )


def mean_loss(model, batch):
    logits = model(batch["images"])
    return nn.functional.cross_entropy(logits, batch["labels"]), logits


def case():
    torch.manual_seed(0)
    # An odd number of rows, so that two ranks get unequal shares.
    batch = {"images": torch.randn(9, 3, 16, 16), "labels": torch.randint(10, (9,))}
    return gradsnap.Case(classifier(), batch, mean_loss)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    golden = gradsnap.load(sys.argv[1])
    model = fully_shard(classifier(), mesh=init_device_mesh("cpu", (size,)))
    golden.load_weights(model)

    batch = golden.batch(dp_rank=rank, dp_size=size)
    loss, logits = mean_loss(model, batch)
    golden.rescale_loss(loss).backward()

    report = golden.check(model, loss_sum=loss * len(logits), logits=logits)
    if rank == 0:
        print(report)
    dist.destroy_process_group()
    report.raise_for_failure()
