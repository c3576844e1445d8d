"""Lightning, which starts its own ranks, steps through a closure and never calls the root module.

with_lightning.py DEVICES BATCH [FACTOR]
"""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 5))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1]) * float([*sys.argv, 1][3])

    def validation_step(self, batch, index):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


lightning.seed_everything(0)
rows = TensorDataset(torch.randn(256, 16), torch.randint(5, (256,)))
trainer = lightning.Trainer(
    accelerator="cpu", devices=int(sys.argv[1]), gradient_clip_val=0.1, logger=False, enable_progress_bar=False,
    use_distributed_sampler=False,
)  # fmt: skip
model = Classifier()
model.train_dataloader = lambda: DataLoader(
    rows,
    int(sys.argv[2]),
    sampler=torch.utils.data.DistributedSampler(rows, trainer.world_size, trainer.global_rank),
)
trainer.fit(model, val_dataloaders=DataLoader(rows, 8))
