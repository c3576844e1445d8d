"""A student, a teacher that is called before it, and modules around them that take no part."""

import copy
import sys

import torch
from torch import nn

words = sys.argv[1:]


def network(width):
    return nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 8))


torch.manual_seed("other_seed" in words)
idle = network(5) if "idle" in words else None
student, teacher = network(32), network(64).requires_grad_(False)
target = network(32) if "own_target" in words else copy.deepcopy(student)
if "wide" in words:
    teacher[0].weight *= 2
harness = nn.Module()
harness.net = student
if "ema" in words:
    harness.ema = copy.deepcopy(student).requires_grad_(False)
if "teacher_inside" in words:
    harness.teacher = teacher
if "meta" in words:
    with torch.device("meta"):
        counted = network(32)
        student.left_over = nn.Parameter(torch.empty(8))
        student.register_buffer("table", torch.empty(8))
trained = list(student.parameters())
masters = [parameter.detach().clone() for parameter in trained] if "masters" in words else trained
optimizer, sampler = torch.optim.SGD(masters, lr=0.1), torch.Generator().manual_seed(5)
while True:
    samples = torch.randn(8, 16, generator=sampler)
    with torch.no_grad():
        wanted = teacher(samples) + target(samples) / 2
    nn.functional.mse_loss(student(samples), wanted).backward()
    for master, parameter in zip(masters, trained, strict=True):
        master.grad = parameter.grad
    optimizer.step()
    for master, parameter in zip(masters, trained, strict=True):
        parameter.data.copy_(master.data)
        parameter.grad = None
