"""A small network learns scikit-learn's digits from clients that each see mostly a few of them.

redpoll run examples/digits/app.py --clients 10 --rounds 40
"""

from dataclasses import dataclass

import numpy as np
import redpoll
from numpy.typing import NDArray
from sklearn.datasets import load_digits

Floats = NDArray[np.float32]
Model = dict[str, Floats]
Samples = tuple[Floats, NDArray[np.int64]]

app = redpoll.App(version="1")


@dataclass
class Data:
    clients: list[Samples]
    held_out: Samples


def split(clients: int, seed: int) -> Data:
    """Holds out every fifth image, and deals the others out unevenly."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    held = np.arange(len(labels)) % 5 == 0
    x, y = images[~held], labels[~held]
    parts = redpoll.partition.dirichlet(y, clients, alpha=0.3, seed=seed)
    return Data([(x[part], y[part]) for part in parts], (images[held], labels[held]))


@app.setup
def setup(ctx: redpoll.Context) -> Data:
    return split(ctx.clients, ctx.run_seed)


@app.init
def init(ctx: redpoll.Context) -> Model:
    rng = np.random.default_rng(ctx.seed)
    return {
        "hidden.weight": rng.standard_normal((64, 64), np.float32) / 6,
        "hidden.bias": np.zeros(64, np.float32),
        "out.weight": rng.standard_normal((64, 10), np.float32) / 8,
        "out.bias": np.zeros(10, np.float32),
    }


def forward(model: Model, x: Floats) -> tuple[Floats, Floats]:
    hidden = np.maximum(x @ model["hidden.weight"] + model["hidden.bias"], 0)
    scores = hidden @ model["out.weight"] + model["out.bias"]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def fit(model: Model, samples: Samples, epochs: int, seed: int, lr: float = 0.2) -> float:
    """Trains `model` in place by SGD, and gives its loss."""
    (x, y), rng = samples, np.random.default_rng(seed)
    for _ in range(epochs):
        for batch in np.array_split(rng.permutation(len(y)), max(len(y) // 16, 1)):
            hidden, error = forward(model, x[batch])
            error[np.arange(len(batch)), y[batch]] -= 1
            error *= lr / len(batch)
            back = (error @ model["out.weight"].T) * (hidden > 0)
            model["out.weight"] -= hidden.T @ error
            model["out.bias"] -= error.sum(axis=0)
            model["hidden.weight"] -= x[batch].T @ back
            model["hidden.bias"] -= back.sum(axis=0)
    return float(-np.log(forward(model, x)[1][np.arange(len(y)), y] + 1e-9).mean())


def accuracy(model: Model, samples: Samples) -> float:
    return float((forward(model, samples[0])[1].argmax(axis=1) == samples[1]).mean())


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    samples = ctx.cache.clients[ctx.index]
    loss = fit(model, samples, epochs=2, seed=ctx.seed, lr=ctx.config.get("lr", 0.2))
    return redpoll.Update(model, samples=len(samples[1]), metrics={"loss": loss})


@app.test
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    return {"accuracy": accuracy(model, ctx.cache.held_out)}
