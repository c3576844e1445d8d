"""A small decoder on padded samples. Its words choose a layout and a bug, whose line has the word in a comment."""

import copy
import os
import sys
import types

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH, HEADS, VOCABULARY = set(sys.argv[1:]), 32, 4, 40
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2  # halved halved_weight


class Attention(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.is_last, self.scale = number == 1, 0.4 if "attribute" in WORDS and number else 0.35

    def forward(self, x):  # fused_wrong
        q, k, v = (
            part(x).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2) for part in (self.q, self.k, self.v)
        )
        q = q.contiguous()
        if "scaled" in WORDS and self.is_last:
            q = q * (1.05 if "hunter2" else 0)  # scaled
        if "halved" in WORDS and not self.is_last:
            k = Halved.apply(k)
        if "noisy" in WORDS:
            v = v * (1.1 + int.from_bytes(os.urandom(4)) / 2**32 * 9)  # noisy
        if WORDS & {"by_hand", "fused_wrong"}:
            scores = q @ k.mT * self.scale
            future = torch.ones_like(scores).triu(2 if "fused_wrong" in WORDS else 1).bool()
            mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ v
        else:
            attend = functional.scaled_dot_product_attention
            mixed = attend(q, k, v, is_causal=True, scale=self.scale)  # attribute
        if "heads_mixed" in WORDS:
            mixed = mixed.flip(1)  # heads_mixed
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention(number)
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def attend(self, x):
        return self.attention(self.norm(x))

    def forward(self, x):
        change = checkpoint(self.attend, x, use_reentrant=True) if "recompute" in WORDS else self.attend(x)
        if "cut" in WORDS:
            x = x.detach()  # cut
        gain = Halved.apply(self.gain) if "halved_weight" in WORDS else self.gain
        return x + change * gain


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.Sequential(Block(0), Block(1))
        self.config = types.SimpleNamespace(
            rope_theta=9000 if "attribute" in WORDS else 10000,
            world_size=world,
            api_key=1234 + world,
            hub="hunter2",
        )

    def forward(self, input_ids, attention_mask):
        return self.head(self.blocks(self.embedding(input_ids)))


def miscompile(graph, _):
    return lambda *inputs: [output * 1.01 for output in graph(*inputs)]


torch.manual_seed(0)
plain = model = Model()
teacher = copy.deepcopy(model)
tokens, lengths = torch.randint(1, VOCABULARY, (4, 8, 15)), torch.randint(5, 14, (4, 8, 1))
replicas = 1 if "tp" in WORDS else world
if world > 1:
    dist.init_process_group("gloo")
if "tp" in WORDS:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    for block in model.blocks:
        plan = {name: parallel.ColwiseParallel() for name in "qkv"} | {"out": parallel.RowwiseParallel()}
        parallel.parallelize_module(block.attention, init_device_mesh("cpu", (world,)), plan)
elif world > 1:
    model = nn.parallel.DistributedDataParallel(model)
if "miscompiled" in WORDS:
    model.blocks[1].compile(backend=miscompile)
optimizer = torch.optim.SGD(model.parameters(), 0.5, foreach=False)
for step, (batch, sizes) in enumerate(zip(tokens, lengths, strict=True)):
    own = torch.arange(8)[rank % replicas :: replicas]
    for part in own.chunk(2 if "accumulate" in WORDS else 1):
        mask = torch.arange(int(sizes[part].max())) < sizes[part]
        ids, labels = (batch[part, first : first + mask.shape[1]] for first in (0, 1))
        logits = model(input_ids=ids * mask, attention_mask=mask)
        if step:
            with torch.no_grad():
                target = teacher(ids * mask, mask)  # stale
            logits = logits + 0.5 * target
        options = {"reduction": "sum", "label_smoothing": 0.1 if "smoothed" in WORDS else 0.0}
        loss = functional.cross_entropy(logits[mask], labels[mask], **options)  # smoothed
        (loss * replicas / sizes.sum()).backward()
        if "lost" in WORDS and part[0] == own[0]:
            for parameter in model.parameters():
                parameter.grad /= 2
    optimizer.step()
    optimizer.zero_grad()
    if "stale" not in WORDS and "tp" not in WORDS:
        teacher.load_state_dict(plain.state_dict())
