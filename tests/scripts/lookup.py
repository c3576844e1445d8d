"""A classifier over an embedding, with some habits and bugs, chosen by word."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

words = set(sys.argv[1:])
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(500, 32, sparse="sparse" in words)
        self.dropout, self.head = nn.Dropout(0.1), nn.Linear(32, 8)

    def forward(self, tokens):
        return self.head(self.dropout(self.table(tokens).mean(1)).tanh())


class Harness(nn.Module):
    """Adds buffers that no gradient depends on, and no parameter that trains."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.average = copy.deepcopy(inner).requires_grad_(False) if "average" in words else None
        self.register_buffer("center", torch.zeros(8))
        self.register_buffer("queue", torch.randn(256) * (3 if "wide_queue" in words else 1))

    def forward(self, tokens):
        logits = self.inner(tokens)
        if self.training:
            self.center.lerp_(logits.detach().mean(0), 0.2 if "hasty_center" in words else 0.1)
        return logits


def validate():
    model.eval()
    print(cross_entropy(model(tokens[-1]), labels[-1]).item())  # with gradients left on
    model.train("stays_in_eval" not in words)


torch.manual_seed(0)
tokens, labels = torch.randint(500, (12, 8, 6)), torch.randint(8, (12, 8))
torch.manual_seed("other_seed" in words)
classifier = Classifier()
model = Harness(classifier) if "harness" in words else classifier
parallel = nn.parallel.DistributedDataParallel(model) if world > 1 else model
if "adagrad" in words:
    optimizer = torch.optim.Adagrad(classifier.parameters(), 0.1)
else:
    optimizer = torch.optim.SGD(classifier.parameters(), 0.1, momentum=0.9)
if "validates" in words:
    validate()
for step in range(len(tokens)):
    cross_entropy(parallel(tokens[step, rank::world]), labels[step, rank::world]).backward()
    if f"off_at_{step + 1}" in words:
        classifier.table.weight.grad *= 1.001
    optimizer.step()
    optimizer.zero_grad(set_to_none="keeps_gradients" not in words)
    if "average" in words:
        for mean, weight in zip(model.average.parameters(), classifier.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.2 if "hasty_average" in words else 0.1)
    if "validates" in words and step % 2:
        validate()
