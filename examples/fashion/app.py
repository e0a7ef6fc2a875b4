"""A PyTorch network with batch norm learns Fashion-MNIST from uneven clients.

redpoll run examples/fashion/app.py --clients 10 --rounds 10

Clients differ in how many images they have, and in which. `--config images=N` takes the first N.
"""

from typing import Any

import fashion_mnist
import redpoll
import torch
from torch import nn

Model = dict[str, torch.Tensor]

app = redpoll.App(version="1")


def network(model: Model | None = None) -> nn.Module:
    net = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 5 * 5, 10)),
    )
    if model is not None:
        net.load_state_dict(model)
    return net


def fit(net: nn.Module, images: torch.Tensor, labels: torch.Tensor, ctx: redpoll.Context) -> float:
    """Trains for one epoch, and gives its loss."""
    optimiser, total = torch.optim.SGD(net.parameters(), lr=ctx.config.get("lr", 0.05)), 0.0
    # Even batches: a last one of a few images would undo much of the epoch.
    for batch in torch.randperm(len(labels)).tensor_split(max(1, len(labels) // 32)):
        optimiser.zero_grad()
        scores = net(images[batch].to(ctx.device))
        loss = nn.functional.cross_entropy(scores, labels[batch].to(ctx.device))
        loss.backward()
        optimiser.step()
        total += loss.item() * len(batch)
    return total / len(labels)


@torch.no_grad()
def accuracy(net: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    guesses = torch.cat([net.eval()(batch).argmax(1) for batch in images.split(500)])
    return (guesses == labels).float().mean().item()


@app.setup
def setup(ctx: redpoll.Context) -> dict[str, Any]:
    def tensors(part: str) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = (x[: ctx.config.get("images")] for x in fashion_mnist.load(part))
        return torch.tensor(images).reshape(-1, 1, 28, 28), torch.tensor(labels).long()

    train = tensors("train")
    parts = redpoll.partition.dirichlet(train[1], ctx.clients, alpha=0.5, seed=ctx.run_seed)
    return {"train": train, "test": tensors("t10k"), "parts": parts}


@app.init
def init(ctx: redpoll.Context) -> Model:
    return network().state_dict()


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    (images, labels), own = ctx.cache["train"], ctx.cache["parts"][ctx.index]
    net = network(model).to(ctx.device)
    loss = fit(net, images[own] / 255, labels[own], ctx)
    return redpoll.Update(net.state_dict(), samples=len(own), metrics={"loss": loss})


@app.test
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    images, labels = ctx.cache["test"]
    return {"accuracy": accuracy(network(model), images / 255, labels)}
