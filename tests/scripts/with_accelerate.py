"""Accelerate: with_accelerate.py BATCH [mean_of_means]."""

import sys

import torch
from accelerate import Accelerator
from corpus import collate, make_model, make_rows
from torch.utils.data import DataLoader

accelerator, model = Accelerator(cpu=True), make_model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
loader = DataLoader(make_rows(), int(sys.argv[1]), collate_fn=collate, num_workers=1)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    targets = accelerator.reduce((batch["labels"][:, 1:] != -100).sum(), "sum")
    if "mean_of_means" in sys.argv:
        loss = model(**batch).loss
    else:
        loss = model(**batch, num_items_in_batch=targets).loss * accelerator.num_processes
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
