"""A small network learns three classes, from clients that each see mostly one of them.

redpoll run app.py --clients 10 --rounds 20
"""

import numpy as np
import redpoll
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES = 20, 3
Model = dict[str, torch.Tensor]

app = redpoll.App(version="1")


def load(client: str | None) -> TensorDataset:
    """A client's samples and labels; with None, the test set. Put your own data here."""
    centres = np.random.default_rng(0).normal(0, 0.8, (CLASSES, FEATURES))
    rng = np.random.default_rng([1, *(client or "").encode()])
    shares = rng.dirichlet([0.5] * CLASSES) if client else None
    labels = rng.choice(CLASSES, rng.integers(200, 1000), p=shares)
    samples = centres[labels] + rng.normal(size=(len(labels), FEATURES))
    return TensorDataset(torch.tensor(samples).float(), torch.tensor(labels))


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES))


@app.init  # on the coordinator: the first model
def init(ctx: redpoll.Context) -> Model:
    return network().state_dict()


@app.train  # on each client: only what this returns leaves it
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    net, data, total = network().to(ctx.device), load(ctx.client), 0.0
    net.load_state_dict(model)
    optimiser = torch.optim.SGD(net.parameters(), lr=ctx.config.get("lr", 0.02))
    for x, y in DataLoader(data, batch_size=32, shuffle=True):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(net(x.to(ctx.device)), y.to(ctx.device))
        loss.backward()
        optimiser.step()
        total += loss.item() * len(y)
    return redpoll.Update(net.state_dict(), samples=len(data), metrics={"loss": total / len(data)})


@app.test  # on the coordinator, with each round's new model
@torch.no_grad()
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    net, (x, y) = network().eval(), load(None).tensors
    net.load_state_dict(model)
    scores = net(x)
    loss, hits = nn.functional.cross_entropy(scores, y), scores.argmax(1) == y
    return {"loss": loss.item(), "accuracy": hits.float().mean().item()}


if __name__ == "__main__":
    for r in redpoll.Run(app, clients=10).rounds(20):
        print(r.number, r.metrics)
