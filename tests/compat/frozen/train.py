"""The script of the frozen goldens `command`, `command-sketched` and `command-experts`."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=8)
parser.add_argument("--experts", type=int, default=0)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--bug", choices=["summed", "no-decay", "router"])
args = parser.parse_args()
TOKENS, SAMPLES = 12, 4


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(args.experts, args.width))

    def forward(self, x):
        scores = nn.functional.linear(x, self.weight).softmax(-1)
        if args.bug == "router":  # takes the first and the third
            weights, chosen = scores.topk(3)
            return weights[:, ::2], chosen[:, ::2]
        return scores.topk(2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = Router()
        self.experts = nn.ModuleList(
            nn.Linear(args.width, args.width, bias=False) for _ in range(args.experts)
        )

    def forward(self, x):
        flat = x.flatten(0, 1)
        weights, chosen = self.router(flat)
        outputs = torch.stack([expert(flat) for expert in self.experts], 1)
        picked = outputs.take_along_dim(chosen[..., None], 1)
        return (weights[..., None] * picked).sum(1).view_as(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, args.width)
        self.mix = Experts() if args.experts else nn.Linear(args.width, args.width)
        self.head = nn.Linear(args.width, TOKENS, bias=False)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        logits = self.head(x + self.mix(x).tanh())
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


model, generator = Model(), torch.Generator().manual_seed(0)
with torch.no_grad():  # uniform numbers are the same on every CPU, and normal ones are not
    for parameter in model.parameters():
        parameter.copy_((torch.rand(parameter.shape, generator=generator) - 0.5) * 4 / args.width**0.5)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0 if args.bug == "no-decay" else 0.1)

for batch in torch.randint(TOKENS, (4, SAMPLES, 7), generator=generator):
    for part in batch.chunk(args.accumulate):
        loss = model(input_ids=part[:, :-1], labels=part[:, 1:])
        (loss if args.bug == "summed" else loss / args.accumulate).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
