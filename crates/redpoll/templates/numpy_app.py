"""Learns to tell three classes apart, from clients that each see mostly one of them.

redpoll run app.py --clients 10 --rounds 20
"""

import numpy as np
import redpoll

FEATURES, CLASSES = 20, 3
Model = dict[str, np.ndarray]

app = redpoll.App(version="1")


def load(client: str | None) -> tuple[np.ndarray, np.ndarray]:
    """A client's samples and labels; with None, the test set. Put your own data here."""
    centres = np.random.default_rng(0).normal(0, 0.8, (CLASSES, FEATURES))
    rng = np.random.default_rng([1, *(client or "").encode()])
    shares = rng.dirichlet([0.5] * CLASSES) if client else None
    labels = rng.choice(CLASSES, rng.integers(200, 1000), p=shares)
    return centres[labels] + rng.normal(size=(len(labels), FEATURES)), labels


def predict(model: Model, x: np.ndarray) -> np.ndarray:
    scores = x @ model["weight"] + model["bias"]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def measure(model: Model, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    chances = predict(model, x)
    loss = -np.log(chances[np.arange(len(y)), y] + 1e-12).mean()
    return {"loss": loss, "accuracy": (chances.argmax(axis=1) == y).mean()}


@app.init  # on the coordinator: the first model
def init(ctx: redpoll.Context) -> Model:
    return {"weight": np.random.normal(0, 0.3, (FEATURES, CLASSES)), "bias": np.zeros(CLASSES)}


@app.train  # on each client: only what this returns leaves it
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    (x, y), lr = load(ctx.client), ctx.config.get("lr", 0.02)
    for batch in np.array_split(np.random.permutation(len(y)), 10):
        error = predict(model, x[batch]) - np.eye(CLASSES)[y[batch]]
        model["weight"] -= lr * x[batch].T @ error / len(batch)
        model["bias"] -= lr * error.mean(axis=0)
    return redpoll.Update(model, samples=len(y), metrics={"loss": measure(model, x, y)["loss"]})


@app.test  # on the coordinator, with each round's new model
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    return measure(model, *load(None))


if __name__ == "__main__":
    for r in redpoll.Run(app, clients=10).rounds(20):
        print(r.number, r.metrics)
