"""What the SCAFFOLD and FedNova examples share: a small network, and very uneven clients.

Most of a client's images are of two or three classes, and some clients have many times as many as
others. The config may have `lr`; `epochs`, or else the `steps` that every client takes;
`images`, which takes only the first so many; and a larger `alpha`, for more even clients.
"""

import math
from collections.abc import Mapping
from typing import Any

import fashion_mnist
import redpoll
import torch
from torch import nn

Model = dict[str, torch.Tensor]
BATCH, LR = 64, 0.05


def network(model: Model | None = None) -> nn.Module:
    net = nn.Sequential(nn.Linear(28 * 28, 100), nn.ReLU(), nn.Linear(100, 10))
    if model is not None:
        net.load_state_dict(model)
    return net


def setup(ctx: redpoll.Context) -> dict[str, Any]:
    def tensors(part: str) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = (x[: ctx.config.get("images")] for x in fashion_mnist.load(part))
        return torch.tensor(images), torch.tensor(labels).long()

    images, labels = tensors("train")
    alpha = ctx.config.get("alpha", 0.1)
    parts = redpoll.partition.dirichlet(labels, ctx.clients, alpha, seed=ctx.run_seed)
    return {"parts": [(images[own], labels[own]) for own in parts], "test": tensors("t10k")}


def init(ctx: redpoll.Context) -> Model:
    return network().state_dict()


def batches(count: int, config: Mapping[str, Any]) -> list[torch.Tensor]:
    """The indices of each step's images, among `count`."""
    if "steps" in config:
        return list(torch.randint(count, (config["steps"], BATCH)))
    epochs = [torch.randperm(count) for _ in range(config.get("epochs", 1))]
    return [batch for epoch in epochs for batch in epoch.tensor_split(math.ceil(count / BATCH))]


def fit(
    model: Model, ctx: redpoll.Context, correction: Model | None = None
) -> tuple[Model, int, int]:
    """Runs SGD with `correction` added to each gradient. Gives the model, samples and steps."""
    (images, labels), net = ctx.cache["parts"][ctx.index], network(model)
    optimiser = torch.optim.SGD(net.parameters(), lr=ctx.config.get("lr", LR))
    steps = batches(len(labels), ctx.config)
    for batch in steps:
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images[batch] / 255), labels[batch]).backward()
        for name, term in (correction or {}).items():
            net.get_parameter(name).grad += term
        optimiser.step()
    return net.state_dict(), len(labels), len(steps)


@torch.no_grad()
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    images, labels = ctx.cache["test"]
    return {"accuracy": (network(model)(images / 255).argmax(1) == labels).float().mean().item()}


def new_app() -> redpoll.App:
    """An app with every hook but `train`."""
    app = redpoll.App(version="1")
    app.setup(setup)
    app.init(init)
    app.test(test)
    return app
