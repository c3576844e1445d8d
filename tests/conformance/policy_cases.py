"""A small model with buffers, or with batch norm, and some ways to spoil it."""

import torch
from torch import nn

import gradsnap

VOCABULARY, WIDTH, LENGTH = 32, 96, 8  # wide enough for its matrices to be sketched


class Model(nn.Module):
    def __init__(self, norm, after_forward):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), norm(), nn.Tanh()) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("table", torch.linspace(1, 2, 4))  # which stands still
        self.register_buffer("average", torch.zeros(4))
        self.after_forward = after_forward

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        self.after_forward(self)
        return self.head(hidden)


def _case(norm=lambda: nn.LayerNorm(WIDTH), after_forward=lambda model: None):
    def loss(model, batch):
        logits = model(batch["tokens"])
        return nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"]), logits

    drawn = torch.randint(VOCABULARY, (3, 2, 12, LENGTH), generator=torch.Generator().manual_seed(0))
    batches = [{"tokens": tokens, "labels": labels} for tokens, labels in drawn]
    return gradsnap.Case(lambda: Model(norm, after_forward), batches, loss)


def plain():
    return _case()


def batch_norm():
    return _case(lambda: nn.BatchNorm1d(LENGTH, track_running_stats=False))


def _average(model):
    model.average.lerp_(model.table, 0.1)


def averaging():
    return _case(after_forward=_average)


def average_misshapen():
    def spoil(model):
        _average(model)
        model.average = model.average.view(2, 2)

    return _case(after_forward=spoil)


def table_moved():
    def spoil(model):
        _average(model)
        model.table.mul_(1.1)

    return _case(after_forward=spoil)


def table_misshapen():
    def spoil(model):
        _average(model)
        model.table = model.table.repeat(2)

    return _case(after_forward=spoil)
