"""Small cases whose gradients jump: pooling, clamping, kinked activations and losses, and selections."""

import torch
from torch import nn
from torch.nn import functional

import gradsnap

ROWS = 24


def _wide(values):
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _case(layers, shape, loss, seed):
    """A run takes its weights and batch from the golden, so there the seed does not matter."""
    generator = torch.Generator().manual_seed(seed)
    batch = {
        "x": torch.randn(ROWS, *shape, generator=generator),
        "label": torch.randint(10, (ROWS,), generator=generator),
        "target": torch.randn(ROWS, 10, generator=generator),
    }

    def step(model, rows):
        output = model(rows["x"])
        return loss(_wide(output), rows["label"], _wide(rows["target"])), output

    return gradsnap.Case(lambda: nn.Sequential(*layers()), batch, step)


class _Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def _cross_entropy(output, label, target):
    return functional.cross_entropy(output, label)


def _convolutions(activation, pool, seed):
    def layers():
        first = [nn.Conv2d(3, 16, 3, padding=1), activation(), pool(8)]
        return [
            *first,
            nn.Conv2d(16, 16, 3, padding=1),
            activation(),
            pool(4),
            nn.Flatten(),
            nn.Linear(256, 10),
        ]

    return _case(layers, (3, 16, 16), _cross_entropy, seed)


def _tokens(first, second, reduce, loss, seed):
    """Two layers on each of 48 tokens, and then one value for each feature."""

    def layers():
        return [nn.Linear(16, 64), first(), nn.Linear(64, 64), second(), _Apply(reduce), nn.Linear(64, 10)]

    return _case(layers, (48, 16), loss, seed)


def max_pool(seed=0):
    return _convolutions(nn.GELU, lambda size: nn.MaxPool2d(2), seed)


def overlapping_pool(seed=0):
    return _convolutions(lambda: nn.ReLU(inplace=True), lambda size: nn.MaxPool2d(3, 2, 1), seed)


def adaptive_pool(seed=0):
    return _convolutions(nn.LeakyReLU, nn.AdaptiveMaxPool2d, seed)


def hard_activations(seed=0):
    return _convolutions(lambda: nn.Hardtanh(-0.5, 0.5), lambda size: nn.AvgPool2d(2), seed)


def clamped(seed=0):
    def l1(output, label, target):
        return functional.l1_loss(output, target)

    return _tokens(lambda: _Apply(lambda x: x.clamp(-0.5, 0.7)), nn.SELU, lambda x: x.mean(1), l1, seed)


def global_maximum(seed=0):
    def hinge(output, label, target):
        return functional.multi_margin_loss(output, label)

    return _tokens(nn.PReLU, lambda: _Apply(torch.abs), lambda x: x.amax(1), hinge, seed)


def top_tokens(seed=0):
    def gated():
        return _Apply(lambda x: torch.where(x > 0.2, x, 0.5 * x + 0.1))

    return _tokens(gated, nn.Tanh, lambda x: x.topk(5, 1).values.mean(1), _cross_entropy, seed)


def median(seed=0):
    def maxout():
        return _Apply(lambda x: torch.maximum(x, x.roll(1, -1)))

    return _tokens(maxout, nn.SiLU, lambda x: x.median(1).values, _cross_entropy, seed)


CASES = [
    max_pool,
    overlapping_pool,
    adaptive_pool,
    hard_activations,
    clamped,
    global_maximum,
    top_tokens,
    median,
]
