"""A thousand clients learn Fashion-MNIST. The app knows nothing of privacy: the run's terms add it.

redpoll run examples/fashion/private_clients.py --clients 1000 --fraction 0.2 --rounds 100 \\
    --privacy epsilon=8,clip=0.5
"""

from typing import Any

import fashion_mnist
import numpy as np
import redpoll

Model = dict[str, Any]

app = redpoll.App(version="1")


@app.setup
def setup(ctx: redpoll.Context) -> dict[str, Any]:
    def arrays(part: str) -> tuple[Any, Any]:
        images, labels = fashion_mnist.load(part)
        return images.astype(np.float32) / 255 - 0.3, labels

    return {"train": arrays("train"), "test": arrays("t10k")}


@app.init
def init(ctx: redpoll.Context) -> Model:
    return {"weight": np.zeros((28 * 28, 10), np.float32), "bias": np.zeros(10, np.float32)}


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    images, labels = (x[ctx.index :: ctx.clients] for x in ctx.cache["train"])
    for _ in range(5):
        scores = images @ model["weight"] + model["bias"]
        errors = np.exp(scores - scores.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(labels)), labels] -= 1
        model["weight"] -= 0.1 * images.T @ errors / len(labels)
        model["bias"] -= 0.1 * errors.mean(axis=0)
    return redpoll.Update(model, samples=len(labels))


@app.test
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    images, labels = ctx.cache["test"]
    guesses = (images @ model["weight"] + model["bias"]).argmax(axis=1)
    return {"accuracy": (guesses == labels).mean()}
