"""A LightningModule, checked by a callback before Lightning clips.

torchrun --standalone --nproc-per-node 2 examples/lightning_module.py goldens/tiny-llama
"""

import os
import sys

import lightning
import torch
from torch.utils.data import DataLoader

import gradsnap


class LanguageModel(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        targets = self.all_gather((batch["labels"][:, 1:] != -100).sum()).sum()
        # DDP averages over ranks, so each divides its sum by the mean count.
        loss = self.model(**batch, num_items_in_batch=targets / self.trainer.world_size).loss
        self.last_loss = loss.detach()
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class GoldenData(lightning.LightningDataModule):
    def train_dataloader(self):
        batch = golden.batch(dp_rank=self.trainer.global_rank, dp_size=self.trainer.world_size)
        return DataLoader([batch], batch_size=None)


class Check(lightning.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        # The inner model, whose parameters have the golden's names.
        self.report = golden.check(module.model, loss=module.all_gather(module.last_loss).mean())


golden = gradsnap.load(sys.argv[1])
check = Check()
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    max_steps=1,
    gradient_clip_val=0.1,
    use_distributed_sampler=False,  # golden.batch has split the rows
    callbacks=[check],
    barebones=True,
)
trainer.fit(LanguageModel(golden.build_model()), GoldenData())
trainer.print(check.report)
check.report.raise_for_failure()
