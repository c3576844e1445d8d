"""Bugs in resuming, in an optimizer's sharding and in dropout, each a strategy for the one case here."""

import functools

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradsnap
from gradsnap.frameworks.dtensor import to_local
from gradsnap.sources.builtin.assembly import Blocks
from gradsnap.sources.builtin.optimizer import make_optimizer, make_schedule
from gradsnap.sources.builtin.step import Loop
from gradsnap.sources.builtin.strategies.fsdp2 import fsdp2

VOCABULARY, WIDTH = 48, 32


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.drop(self.down(functional.gelu(self.up(self.norm(hidden)))))


class _Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.layers = nn.ModuleList(_Block() for _ in range(2))
        nn.init.normal_(self.embedding.weight, std=0.2)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


def tied():
    def loss(model, batch):
        logits = model(batch["tokens"])
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return functional.cross_entropy(wide.transpose(1, 2), batch["labels"]), logits

    drawn = torch.randint(VOCABULARY, (4, 2, 12, 24), generator=torch.Generator().manual_seed(0))
    return gradsnap.Case(_Tied, [{"tokens": tokens, "labels": labels} for tokens, labels in drawn], loss)


def _after_loading(spoil):
    """A strategy whose resuming does this to the replay, once the checkpoint is loaded."""

    @functools.wraps(spoil)
    def strategy(model, context):
        context.shared(Loop).after_loading.append(torch.no_grad()(spoil))
        return model

    return strategy


@_after_loading
def moments_dropped(replay):
    for state in replay.optimizer.state.values():
        state["exp_avg"].zero_()
        state["exp_avg_sq"].zero_()


@_after_loading
def step_count_reset(replay):
    for state in replay.optimizer.state.values():
        state["step"].zero_()


@_after_loading
def schedule_restarted(replay):
    replay.schedule = make_schedule(replay.optimizer, replay.manifest.optimizer, replay.manifest.steps)


@_after_loading
def data_restarted(replay):
    replay.next_batch = 1


@_after_loading
def masters_from_bf16(replay):
    for parameter in replay.model.parameters():
        parameter.copy_(parameter.bfloat16())


@_after_loading
def untied_on_load(replay):
    """Assigning makes a parameter for each name."""
    head = replay.model.head
    head.load_state_dict({"weight": head.weight.clone()}, assign=True)


def muon_on_shards(model, context):
    wrapped, loop = fsdp2(model, context), context.shared(Loop)

    def build():
        shards = {parameter: nn.Parameter(to_local(parameter)) for parameter in wrapped.parameters()}
        loop.optimizer = make_optimizer(shards.values(), context.reader.manifest.optimizer)

        def update():
            for parameter, shard in shards.items():
                shard.grad = to_local(parameter.grad)
            loop.optimizer.step()

        loop.update = update

    loop.before_training.append(build)
    return wrapped


def new_masks_in_recomputation(model, context):
    """A backend, since the blocks are wrapped before any data-parallel strategy applies."""
    context.shared(Blocks).checkpoint = functools.partial(
        checkpoint, use_reentrant=False, preserve_rng_state=False
    )
    return model
