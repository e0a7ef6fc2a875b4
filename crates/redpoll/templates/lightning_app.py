"""A LightningModule learns three classes, from clients that each see mostly one of them.

redpoll run app.py --clients 10 --rounds 20
"""

import lightning
import numpy as np
import redpoll
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES = 20, 3


def load(client: str, count: int) -> TensorDataset:
    """A client's samples and labels. Put your own data here."""
    centres = np.random.default_rng(0).normal(0, 0.8, (CLASSES, FEATURES))
    rng = np.random.default_rng([count, *client.encode()])
    labels = rng.choice(CLASSES, count, p=rng.dirichlet([0.5] * CLASSES))
    samples = centres[labels] + rng.normal(size=(count, FEATURES))
    return TensorDataset(torch.tensor(samples).float(), torch.tensor(labels))


class Data(lightning.LightningDataModule):
    def __init__(self, client: str) -> None:
        super().__init__()
        self.client = client

    def train_dataloader(self) -> DataLoader:
        return DataLoader(load(self.client, 256), batch_size=32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(load(self.client, 64), batch_size=64)


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(FEATURES, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, CLASSES)
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        scores, y = self.net(batch[0]), batch[1]
        self.log("val_loss", nn.functional.cross_entropy(scores, y))
        self.log("val_accuracy", (scores.argmax(1) == y).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def make(ctx: redpoll.Context) -> tuple[lightning.Trainer, Classifier, Data]:
    trainer = lightning.Trainer()  # for a schedule, give max_steps for all rounds together
    # The coordinator calls this too, with None for the client, and asks for no loader.
    return trainer, Classifier(ctx.config.get("lr", 0.002)), Data(ctx.client)


# A round is one epoch, or --config steps=N. The last model is exported as model.ckpt.
app = redpoll.compat.lightning.app(make, version="1")

if __name__ == "__main__":
    for r in redpoll.Run(app, clients=10).rounds(20):
        print(r.number, r.metrics)
