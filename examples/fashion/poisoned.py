"""A network learns Fashion-MNIST while every fifth client pulls the other way.

redpoll run examples/fashion/poisoned.py --clients 20 --rounds 30 --strategy median
"""

from typing import Any

import fashion_mnist
import redpoll
import torch
from torch import nn

Model = dict[str, torch.Tensor]

app = redpoll.App(version="1")


def network(model: Model | None = None) -> nn.Module:
    net = nn.Sequential(nn.Linear(28 * 28, 100), nn.ReLU(), nn.Linear(100, 10))
    if model is not None:
        net.load_state_dict(model)
    return net


@app.setup
def setup(ctx: redpoll.Context) -> dict[str, Any]:
    data = {part: tuple(map(torch.tensor, fashion_mnist.load(part))) for part in ("train", "t10k")}
    parts = redpoll.partition.dirichlet(data["train"][1], ctx.clients, alpha=5, seed=ctx.run_seed)
    return {**data, "parts": [torch.from_numpy(part) for part in parts]}


@app.init
def init(ctx: redpoll.Context) -> Model:
    return network().state_dict()


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    (images, labels), own = ctx.cache["train"], ctx.cache["parts"][ctx.index]
    net = network(model)
    optimiser = torch.optim.SGD(net.parameters(), lr=0.1)
    for batch in own[torch.randperm(len(own))].split(64):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(images[batch] / 255), labels[batch].long()).backward()
        optimiser.step()
    trained = net.state_dict()
    if ctx.config.get("poison", True) and ctx.index % 5 == 0:
        # It sends the opposite of what it learned, five times over.
        trained = {name: x - 5 * (trained[name] - x) for name, x in model.items()}
    return redpoll.Update(trained, samples=len(own))


@app.test
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    images, labels = ctx.cache["t10k"]
    with torch.no_grad():
        return {
            "accuracy": (network(model)(images / 255).argmax(1) == labels).float().mean().item()
        }
