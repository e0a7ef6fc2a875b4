"""A convolutional network in Lightning, with one cycle of the learning rate over all rounds.

pip install lightning scikit-learn
redpoll run examples/frameworks/with_lightning.py --clients 5 --rounds 20 --config steps=10

Each client validates on a fifth of its own images. With --processes 2, each trains in two
processes.
"""

from typing import Any

import digit_images
import lightning
import redpoll
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Digits(lightning.LightningDataModule):
    def __init__(self, ctx: redpoll.Context) -> None:
        super().__init__()
        self.ctx = ctx

    def setup(self, stage: str) -> None:
        x, y = map(torch.tensor, digit_images.of_client(self.ctx))
        # This runs under the run's seed, so the split is the same in every round.
        self.train, self.held_out = random_split(TensorDataset(x.movedim(3, 1), y), [0.8, 0.2])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, batch_size=16, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.held_out, batch_size=128)


class Network(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(8 * 8 * 16, 10),
        )
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.accuracy(self.net(batch[0]), batch[1])
        self.log("val_accuracy", self.accuracy)

    def configure_optimizers(self) -> dict[str, Any]:
        optimiser = torch.optim.AdamW(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, self.hparams.lr, total_steps=self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


def make(ctx: redpoll.Context) -> tuple[lightning.Trainer, Network, Digits]:
    trainer = lightning.Trainer(
        max_steps=ctx.config.get("total_steps", 200),  # of all rounds together
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
    )
    return trainer, Network(ctx.config.get("lr", 0.01)), Digits(ctx)


app = redpoll.compat.lightning.app(make, version="1")
