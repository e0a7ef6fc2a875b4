"""Five sites learn Fashion-MNIST, and each protects its single images with DP-SGD.

redpoll run examples/fashion/private_records.py --clients 5 --rounds 10 --secure

`--config epsilon=E` is what `--config rounds=N` rounds may spend.
`--config images=N` takes the first N images.
"""

import functools
import math
from typing import Any

import fashion_mnist
import redpoll
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

Model = dict[str, torch.Tensor]

# What a site declares. It is public, so it is a round number and not the data set's length.
RECORDS, BATCH, DELTA = 12_000, 500, 1e-5

app = redpoll.App(version="1")


@functools.cache
def noise(epsilon: float, rounds: int, records: int) -> float:
    return redpoll.privacy.noise(
        epsilon, BATCH / records, rounds * math.ceil(records / BATCH), DELTA
    )


@app.setup
def setup(ctx: redpoll.Context) -> dict[str, Any]:
    def tensors(part: str) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = (x[: ctx.config.get("images")] for x in fashion_mnist.load(part))
        return torch.tensor(images) / 255 - 0.3, torch.tensor(labels).long()

    return {"train": tensors("train"), "test": tensors("t10k")}


@app.init
def init(ctx: redpoll.Context) -> Model:
    return nn.Linear(28 * 28, 10).state_dict()


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    net, records = nn.Linear(28 * 28, 10), ctx.config.get("records", RECORDS)
    net.load_state_dict(model)
    data = TensorDataset(*(x[ctx.index :: ctx.clients] for x in ctx.cache["train"]))
    z = noise(ctx.config.get("epsilon", 3), ctx.config.get("rounds", 10), records)
    # With more noise, smaller steps do better.
    optimiser = torch.optim.SGD(net.parameters(), lr=min(2, 8 / z))
    module, optimiser, loader = ctx.private.opacus(
        net, optimiser, DataLoader(data, BATCH), clip=1, noise=z, records=records
    )
    for images, labels in loader:
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(images), labels).backward()
        optimiser.step()
    return redpoll.Update(net.state_dict(), samples=records)


@app.test
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    images, labels = ctx.cache["test"]
    guesses = nn.functional.linear(images, model["weight"], model["bias"]).argmax(1)
    return {"accuracy": (guesses == labels).float().mean().item()}
