"""The case of the frozen golden `format-1-case`."""

import torch
from torch import nn

import gradsnap


def case():
    def loss(model, batch):
        output = model(batch["x"])
        return nn.functional.mse_loss(output, batch["y"]), output

    x, y = torch.randn(2, 6, 16, generator=torch.Generator().manual_seed(0))
    return gradsnap.Case(
        lambda: nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)),
        {"x": x.requires_grad_(), "y": y},
        loss,
    )
