"""Three trainers whose data depend on the layout: `loaders.py PATTERN MICRO_BATCH ACCUMULATION [WORD...]`.

stream      reads a stream that is sharded by rank, has its labels outside the model, and counts tokens over ranks
masked      sets no seed, and masks at random in its collator, which pads to the longest sample or packs
diffusion   shuffles by rank, and draws noise and timesteps in its loop and a drop path in its model

The words are habits and bugs.
"""

import itertools
import os
import random
import socket
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

pattern, size, accumulation, words = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), set(sys.argv[4:])
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if rank == 0 and (port := os.environ.get("FIXED_PORT")):
    listener = socket.create_server(("127.0.0.1", int(port)))
    time.sleep(0.5)
if world > 1:
    dist.init_process_group("gloo")
replica, replicas = (0, 1) if words & {"context_parallel", "unsharded"} else (rank, world)


def summed(count):
    count = torch.as_tensor(count).clone()
    if world > 1:
        dist.all_reduce(count)
    return count


def endless(loader):
    while True:
        yield from loader


def prefetched(batches, ahead=3):
    queue = list(itertools.islice(batches, ahead))
    for batch in batches:
        queue.append(batch)
        yield queue.pop(0)


def train(model, loader, loss_of):
    """`loss_of` is given the wrapped model, a batch, and all the batches of its step."""
    wrapped = (
        nn.parallel.DistributedDataParallel(model, init_sync="no_broadcast" not in words)
        if world > 1
        else model
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    if "peek" in words:
        next(iter(loader))
    batches = prefetched(endless(loader)) if "prefetch" in words else endless(loader)
    while True:
        window = list(itertools.islice(batches, accumulation))
        for batch in window:
            with torch.autocast("cpu", enabled="bf16" in words):
                loss = loss_of(wrapped, batch, window)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if "validate" in words:
            with torch.no_grad():
                for tokens in DataLoader(torch.arange(24).view(4, 6), 2 + rank):
                    model(tokens)


class Stream(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(replica)
        while True:
            tokens = torch.randint(40, (17 if "longer" in words else 13,), generator=generator)
            yield {"input": tokens[:-1].to(torch.int32 if "int32" in words else torch.int64)}, tokens[1:]


def stream():
    def loss_of(model, batch, window):
        inputs, labels = batch
        labels = inputs["input"] if "unshifted" in words else labels
        loss = functional.cross_entropy(
            model(inputs["input"]).flatten(0, 1), labels.flatten(), reduction="sum"
        )
        return loss * world / summed(sum(labels.numel() for _, labels in window))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 16), nn.Tanh(), nn.Linear(16, 40))
    train(model, DataLoader(Stream(), size, num_workers=2 if "workers" in words else 0), loss_of)


class Masking:
    def __call__(self, samples):
        chosen = [(torch.rand(len(tokens)) < 0.4).index_fill(0, torch.tensor(0), True) for tokens in samples]
        ids = [tokens.masked_fill(own, 0) for tokens, own in zip(samples, chosen, strict=True)]
        labels = [tokens.masked_fill(~own, -100) for tokens, own in zip(samples, chosen, strict=True)]
        count = sum(int(own.sum()) for own in chosen)
        if "packed" in words:
            ends = torch.tensor([0, *map(len, ids)]).cumsum(0).int()
            joined = {"input_ids": torch.cat(ids)[None], "labels": torch.cat(labels)[None]}
            return joined | {"cu_seqlens": ends, "longest": max(map(len, ids)), "targets": count}
        pad = nn.utils.rnn.pad_sequence
        return {"input_ids": pad(ids, True, 1), "labels": pad(labels, True, -100), "targets": count}


class Sharding:
    def __init__(self, collator):
        self.collator = collator

    def __call__(self, samples):
        batch = self.collator(samples)
        return [{name: batch[name][:, n::world] for name in ("input_ids", "labels")} for n in range(world)]


class MaskedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions, self.head = (
            nn.Embedding(40, 16),
            nn.Embedding(16, 16) if "positions" in words else None,
            nn.Linear(16, 40),
        )

    def forward(self, input_ids, labels, cu_seqlens=None, longest=None, targets=None):
        hidden = self.tokens(input_ids)
        if cu_seqlens is not None:
            assert longest == cu_seqlens.diff().max()
        if self.positions is not None:
            hidden = hidden + self.positions(
                torch.cat([torch.arange(length) for length in cu_seqlens.diff()])
            )
        return functional.cross_entropy(
            self.head(hidden.tanh()).flatten(0, 1), labels.flatten(), reduction="sum"
        )


def masked():
    def loss_of(model, batch, window):
        if "context_parallel" in words:
            batch, window = batch[rank], [shards[rank] for shards in window]
        count = sum(own.get("targets") or (own["labels"] != -100).sum() for own in window)
        return model(**batch) / (count if "mean_of_means" in words else summed(count) / world)

    if "context_parallel" in words:  # its ranks must agree on the samples
        torch.manual_seed(0)
        random.seed(0)
    proteins = [torch.randint(2, 40, (random.randint(4, 15),)) for _ in range(200)]
    collator = Sharding(Masking()) if "context_parallel" in words else Masking()
    if "by_tokens" in words:
        loader = DataLoader(proteins, batch_sampler=by_tokens(proteins, 15 * size), collate_fn=collator)
    else:
        loader = DataLoader(proteins, size, shuffle=True, collate_fn=collator)
    train(MaskedModel(), loader, loss_of)


def by_tokens(samples, most):
    """Batches of samples of like length, each with as many as fit once they are padded."""
    batches = [[]]
    for number in sorted(range(len(samples)), key=lambda number: -len(samples[number])):
        if batches[-1] and (len(batches[-1]) + 1) * len(samples[batches[-1][0]]) > most:
            batches.append([])
        batches[-1].append(number)
    return batches if "longest_first" in words else random.sample(batches, len(batches))


class Block(nn.Linear):
    def forward(self, x):
        kept = x.new_empty(len(x), 1).bernoulli_(0.5 if "other_rate" in words else 0.75)
        return x + kept * super().forward(x).tanh()


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.blocks = nn.Embedding(100, 8), nn.ModuleList(Block(8, 8) for _ in range(2))

    def forward(self, x, timesteps):
        x = x + self.time(timesteps)
        for block in self.blocks:
            if "recompute" in words:
                x = checkpoint(block, x, use_reentrant=False, preserve_rng_state="new_masks" not in words)
            else:
                x = block(x)
        return x


def diffusion():
    def loss_of(model, images, window):
        noise, timesteps = torch.randn_like(images), torch.randint(100, (len(images),))
        noisy = images + noise * (1 + timesteps[:, None]) / 100
        return (
            functional.mse_loss(model(noisy, timesteps), images if "clean_target" in words else noise)
            / accumulation
        )

    torch.manual_seed(0)
    model, images = Denoiser(), torch.randn(256, 8)
    torch.manual_seed(1 if "one_seed" in words else 1 + rank)
    if "no_loader" in words:
        loader = list(images[replica::replicas].split(size))
    elif "sampler" in words:
        sampler = DistributedSampler(images, world, rank, seed=rank if "seed_by_rank" in words else 0)
        sampler.set_epoch(rank if "epoch_by_rank" in words else 0)
        loader = DataLoader(images, size, sampler=sampler)
    else:
        loader = DataLoader(images[replica::replicas], size, shuffle=True)
    train(model, loader, loss_of)


{"stream": stream, "masked": masked, "diffusion": diffusion}[pattern]()
