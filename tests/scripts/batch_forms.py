"""One image classifier, with its batches in many forms: `batch_forms.py FORM MICRO_BATCH ACCUMULATION [WORD...]`.

prompt      gives the model the same prompt first for every image, and noise
captions    gives the model a caption first, and an image that its loader has augmented
noise       draws noise before the call, and gives it as a second argument
target      draws noise before the call, and uses it only in the loss
teacher     calls a frozen module with random weights first
own_labels  calls the model without gradients first, for its labels
sparse      gives the model a sparse matrix too
boxes       has a varying number of labels for each image, and these first
list        is a list of images
object      is an object of the script's own
texts       is a list of strings, and has its labels beside them
texts_alone has nothing but strings
time_first  has its samples on the second axis

With the word `blocks`, ranks have other samples than one rank has.
"""

import os
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

form, size, accumulation, words = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), set(sys.argv[4:])
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
IMAGES, LABELS = torch.randn(128, 3, 6, 6), torch.randint(5, (128,))


class Batch:
    def __init__(self, images):
        self.images = images

    def to(self, device):
        return Batch(self.images.to(device))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.text = nn.Embedding(128, 5) if form in ("prompt", "captions") else None
        norm = nn.BatchNorm2d(4) if "batch_norm" in words else nn.Identity()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), norm, nn.Tanh(), nn.Flatten(), nn.Linear(64, 5))

    def forward(self, first, second=None):
        if self.text is not None:
            return self.text(first).mean(1) + self.layers(second)
        if form == "sparse":
            return second @ self.layers(first)
        if form == "noise":
            return self.layers(first + second)
        if form == "boxes":
            return self.layers(first["images"])[first["owners"]]
        if form.startswith("texts"):
            return self.layers(IMAGES[list(map(int, first))])
        if form == "list":
            return self.layers(torch.stack(first))
        if form == "object":
            return self.layers(first.images)
        return self.layers(first.transpose(0, 1) if form == "time_first" else first)


def collate(numbers):
    images, labels = IMAGES[numbers], LABELS[numbers]
    if form == "boxes":
        owners = torch.arange(len(numbers)).repeat_interleave(1 + torch.tensor(numbers) % 3)
        return {"owners": owners, "images": images}, labels[owners]
    if form.startswith("texts"):
        return list(map(str, numbers)), labels if form == "texts" else list(map(str, labels.tolist()))
    if form == "captions":
        captions = torch.tensor(numbers)[:, None].expand(-1, 6)
        brightness = 1 if "plain" in words else torch.rand(len(images), 1, 1, 1)
        return (captions, images * brightness), labels.roll(1) if "mislabelled" in words else labels
    others = {"list": list(images), "object": Batch(images), "time_first": images.transpose(0, 1)}
    return others.get(form, images), labels


def logits_of(model, images):
    if form == "captions":
        return model(*images)
    if form == "sparse":
        return model(images, torch.eye(len(images)).to_sparse())
    if form == "teacher":
        return model(teacher(images))
    if form == "own_labels":
        with torch.no_grad():
            guess = model(images.flip(1))
        return model(images) + guess
    if form not in ("prompt", "noise", "target"):
        return model(images)
    if "reseeds" in words:
        torch.manual_seed(7)
    noise = torch.randn_like(images) * torch.rand(len(images), 1, 1, 1)
    if "numpy" in words:
        noise = torch.from_numpy(np.random.randn(*images.shape)).float()
    if "permuted" in words:
        noise = images[torch.randperm(len(images))]
    if "rare" in words:
        noise = torch.empty_like(images).cauchy_().tanh() * torch.empty_like(images).random_(3)
        noise /= torch.empty_like(images).geometric_(0.5)
        noise += torch.binomial(torch.full_like(images, 2), torch.full_like(images, 0.5))
    if "twice" in words:  # as a discriminator is called, so that a draw is for half the rows
        return model(images) + model(images.flip(1)) * noise.flatten(1)[:, :5]
    if form == "prompt":
        return model(torch.arange(6).expand(len(images), 6), images + noise)
    return model(images, noise) if form == "noise" else model(images) + noise.flatten(1)[:, :5]


torch.manual_seed(5 if "other_start" in words else 0)
teacher = nn.Conv2d(3, 3, 1).requires_grad_(False) if form == "teacher" else None
model = nn.parallel.DistributedDataParallel(Model()) if world > 1 else Model()
optimizer = torch.optim.AdamW(model.parameters(), 2e-3 if "faster" in words else 1e-3)
torch.manual_seed(1 + rank)
share = range(rank * 64, (rank + 1) * 64) if "blocks" in words else range(rank, 128, world)
for number, (images, labels) in enumerate(DataLoader(share, size, collate_fn=collate), 1):
    labels = torch.tensor(list(map(int, labels))) if form == "texts_alone" else labels
    loss = functional.cross_entropy(logits_of(model, images), labels, reduction="sum") * world / 8
    (loss * (1.05 if "scaled" in words else 1)).backward()
    if number % accumulation == 0:
        optimizer.step()
        optimizer.zero_grad()
