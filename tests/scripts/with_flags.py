"""A small loop with harmless flags. --plant makes some of them go wrong together."""

import argparse
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
for flag in (
    "--recompute",
    "--accumulate",
    "--fused",
    "--foreach",
    "--zeros",
    "--plant",
    "--hang",
    "--crash",
):
    parser.add_argument(flag, action="store_true")
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--api-key")
flags = parser.parse_args()
if flags.hang:
    time.sleep(600)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, flags.width), nn.Tanh(), nn.Linear(flags.width, 16))
decay = 0.5 if flags.plant and flags.fused and flags.zeros else 0.1
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=decay, fused=flags.fused)
parts = 2 if flags.accumulate else 1
for batch in torch.randn(10, 8, 16):
    for x in batch.chunk(parts):
        y = checkpoint(model, x, use_reentrant=False) if flags.recompute else model(x)
        assert not flags.crash
        ((y - x).square().mean() / (1 if flags.plant and flags.recompute else parts)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=flags.foreach)
    optimizer.step()
    optimizer.zero_grad(set_to_none=not flags.zeros)
