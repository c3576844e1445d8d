"""Bugs that need a model or a loss of their own. Each has an honest case, to record, and a faulty one."""

import torch
from torch import nn
from torch.nn import functional

import gradsnap
from gradsnap.sources.builtin.strategies.ddp import ddp

VOCABULARY, WIDTH = 64, 32


class _Block(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.norm, self.mixer, self.out = nn.LayerNorm(WIDTH), mixer, nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, **context):
        return hidden + self.out(functional.gelu(self.mixer(self.norm(hidden), **context)))


class _Model(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(_Block(mixer()) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, **context):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, **context)
        return self.head(hidden)


def _batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(VOCABULARY, (2, 12, 24), generator=generator)
    start = torch.randint(4, 20, (12, 1), generator=generator)
    weight = (0.3 * torch.randn(12, 24, generator=generator)).exp()
    return {
        "tokens": tokens,
        "labels": labels,
        "document": (torch.arange(24) >= start).long(),
        "weight": weight,
    }


def _token_losses(logits, batch):
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(wide.transpose(1, 2), batch["labels"], reduction="none")


def _plain_loss(model, batch):
    logits = model(batch["tokens"])
    return _token_losses(logits, batch).mean(), logits


def _linear():
    return nn.Linear(WIDTH, WIDTH)


def weighted(dropped=False):
    def loss(model, batch):
        logits = model(batch["tokens"])
        return (_token_losses(logits, batch) * (1 if dropped else batch["weight"])).mean(), logits

    return gradsnap.Case(lambda: _Model(_linear), _batch(), loss)


def token_weight_dropped():
    return weighted(dropped=True)


class _ShortConvolution(nn.Module):
    def __init__(self, crosses):
        super().__init__()
        self.taps, self.crosses = nn.Parameter(torch.randn(3, WIDTH) * 0.5), crosses

    def forward(self, hidden, document):
        total = hidden * self.taps[0]
        for back in (1, 2):
            earlier = functional.pad(hidden, (0, 0, back, -back))
            same = functional.pad(document, (back, -back)) == document
            total = total + self.taps[back] * (earlier if self.crosses else earlier * same[..., None])
        return total


def packed_convolution(crosses=False):
    """It returns no logits, so only the blocks' outputs show that the forward pass is wrong."""

    def loss(model, batch):
        return _token_losses(model(batch["tokens"], document=batch["document"]), batch).mean()

    return gradsnap.Case(lambda: _Model(lambda: _ShortConvolution(crosses)), _batch(), loss)


def convolution_crosses_documents():
    return packed_convolution(crosses=True)


class _Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = _linear().requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(hidden))


def lora():
    return gradsnap.Case(lambda: _Model(_Adapted), [_batch(step) for step in range(2)], _plain_loss)


def lora_factor_unreduced(model, context):
    """Its gradient is zero in the first step, while the other factor is."""
    names = [name for name, _ in model.named_parameters() if name.endswith("down.weight")]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return ddp(model, context)


def running_statistics():
    def mixer():
        return nn.Sequential(_linear(), nn.BatchNorm1d(24))

    return gradsnap.Case(lambda: _Model(mixer), _batch(), _plain_loss)


def buffer_spoilt(model, context):
    """Momentum in the other convention, where it is the old value's share."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.momentum = 1 - module.momentum
    return model
