"""A small convolutional network with batch norm, ReLU and pooling: `convnet.py SEED [WORD...]`."""

import sys

import torch
from torch import nn

seed, words = int(sys.argv[1]), set(sys.argv[2:])
torch.manual_seed(seed + 1000 * ("other_seed" in words))
layout = torch.channels_last if "channels_last" in words else torch.contiguous_format
blocks = [(nn.Conv2d(width, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for width in (3, 8)]
model = nn.Sequential(
    *blocks[0], nn.MaxPool2d(2), *blocks[1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
)
model.to(memory_format=layout)
optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, fused="fused" in words)
data = torch.Generator().manual_seed(seed)
while True:
    images, labels = torch.rand(8, 3, 32, 32, generator=data), torch.randint(4, (8,), generator=data)
    with torch.autocast("cpu", enabled="bf16" in words):
        loss = nn.functional.cross_entropy(model(images.contiguous(memory_format=layout)), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
