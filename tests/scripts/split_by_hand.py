"""A small language model under parallelism that is written by hand. Its words are NAME or NAME=NUMBER."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

given = dict(word.partition("=")[::2] for word in sys.argv[1:])
tensor, stages, parts = (int(given.get(name, 1)) for name in ("tensor", "stages", "parts"))
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
replicas, VOCABULARY, LAYERS = world // tensor // stages, 49, 4
# Replicas are neighbours, so a rank's shard is not its number modulo the count of shards.
replica, shard, stage = rank % replicas, rank // replicas % tensor, rank // replicas // tensor
if world > 1:
    dist.init_process_group("gloo")
    grid = torch.arange(world).view(stages, tensor, replicas)
    pipeline_group, tensor_group, replica_group = (
        dist.new_subgroups_by_enumeration(grid.movedim(axis, -1).flatten(0, 1).tolist())[0]
        for axis in range(3)
    )


def summed(values):
    """Over the shards, as a constant."""
    total = values.detach().clone()
    if tensor > 1:
        dist.all_reduce(total, group=tensor_group)
    return total


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate_up, self.down = nn.Linear(16, 2 * width), nn.Linear(width, 16, bias=False)
        self.register_buffer("scale", 1 + torch.rand(16))
        self.gate_up.bias.data.zero_()

    def forward(self, hidden):
        inner = hidden * self.scale
        if "unsummed" not in given:
            inner.register_hook(summed)
        fused = self.gate_up(inner)
        gate, up = fused.chunk(2, -1) if "halves" in given else fused.unflatten(-1, (-1, 2)).unbind(-1)
        own = self.down(gate.tanh() * up)
        return hidden + own + (summed(own) - own.detach())


class Model(nn.Module):
    def __init__(self, embedding, layers, head):
        super().__init__()
        self.embedding, self.layers, self.head = embedding, nn.ModuleDict(layers), head

    def forward(self, hidden):
        for module in filter(None, (self.embedding, *self.layers.values(), self.head)):
            hidden = module(hidden)
        return hidden[..., :VOCABULARY]


def cut(module, name, dim, fused=1):
    halves = getattr(module, name).detach().chunk(fused, dim)
    setattr(module, name, nn.Parameter(torch.cat([half.chunk(tensor, dim)[shard] for half in halves], dim)))


def mean_loss(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


torch.manual_seed(int(given.get("seed", 0)))
rows = 64 if "padded" in given else VOCABULARY
layers = [Layer(int(given.get("width", 24))) for _ in range(int(given.get("layers", LAYERS)))]
embedding, head = nn.Embedding(rows, 16), nn.Linear(16, rows, bias=False)
torch.manual_seed(1 + rank // replicas)
for layer in layers:
    for name in ("weight", "bias"):
        cut(layer.gate_up, name, 0, fused=2 if "halves" in given else 1)
    cut(layer.down, "weight", 1)
    if "own_draws" in given:
        layer.gate_up.weight.data.uniform_(-0.25, 0.25)
        layer.down.weight.data.uniform_(-(24**-0.5), 24**-0.5)
models, count = [], stages * parts
for number in range(stage, count, stages):
    own = [at for at in range(len(layers)) if at * count // len(layers) == number]
    named = {str(at - own[0] if "from_0" in given else at): layers[at] for at in own}
    models.append(Model(embedding if number == 0 else None, named, head if number == count - 1 else None))
del layers, layer, embedding, head, named
optimizer = torch.optim.AdamW([parameter for model in models for parameter in model.parameters()])
if stages > 1:
    from torch.distributed import pipelining

    built = [
        pipelining.PipelineStage(model, number, count, torch.device("cpu"), group=pipeline_group)
        for number, model in zip(range(stage, count, stages), models, strict=True)
    ]
    kind = pipelining.ScheduleInterleaved1F1B if parts > 1 else pipelining.ScheduleGPipe
    schedule = kind(built if parts > 1 else built[0], 2, mean_loss)
sampler = torch.Generator().manual_seed(1)
while True:
    ids, labels = torch.randint(VOCABULARY, (2, 8, 6), generator=sampler).chunk(replicas, 1)[replica]
    if stages == 1:
        mean_loss(models[0](ids), labels).backward()
    else:
        schedule.step(*([ids] if stage == 0 else []), target=labels if stage == stages - 1 else None)
    if replicas > 1:
        for parameter in optimizer.param_groups[0]["params"]:
            dist.all_reduce(parameter.grad.div_(replicas), group=replica_group)
    optimizer.step()
    optimizer.zero_grad()
