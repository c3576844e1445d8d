"""Several modules, and no optimizer: `updated_by_hand.py [WORD...]`. The critic steps twice as often as the others."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

words = set(sys.argv[1:])
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
# The features get gradients, and are never updated.
features, encoder, decoder, critic = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))


def update(modules, losses):
    weights = [weight for module in modules for weight in module.parameters()]
    totals = [torch.zeros_like(weight) for weight in weights]
    for loss in losses:
        for module in (encoder, decoder, critic):
            module.zero_grad()
        loss.backward()
        for weight in weights if world > 1 else ():
            dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
        for total, weight in zip(totals, weights, strict=True):
            total += weight.grad
    for total, weight in zip(totals, weights, strict=True):
        weight.data -= (
            0.00105 if "faster_decoder" in words and weight is decoder[0].weight else 0.001
        ) * total


def losses_of(batch, power):
    parts = batch[rank::world].chunk(2 if "own_sums" in words else 1)
    return (critic(decoder(encoder(features(part)))).pow(power).mean() / len(parts) for part in parts)


for step, batch in enumerate(torch.randn(100, 8, 8)):
    update([critic], losses_of(batch, 2))
    if step % 2:
        update([encoder, decoder], losses_of(batch, 1))
