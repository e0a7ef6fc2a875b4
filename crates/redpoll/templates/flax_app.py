"""A Flax network learns three classes, from clients that each see mostly one of them.

redpoll run app.py --clients 10 --rounds 20
"""

from pathlib import Path
from typing import Any

import flax
import jax
import numpy as np
import optax
import redpoll
from flax import linen as nn

FEATURES, CLASSES, BATCH = 20, 3, 32
Model = dict[str, Any]

app = redpoll.App(version="1")
net = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(CLASSES)])


def load(client: str | None) -> tuple[np.ndarray, np.ndarray]:
    """A client's samples and labels; with None, the test set. Put your own data here."""
    centres = np.random.default_rng(0).normal(0, 0.8, (CLASSES, FEATURES))
    rng = np.random.default_rng([1, *(client or "").encode()])
    shares = rng.dirichlet([0.5] * CLASSES) if client else None
    labels = rng.choice(CLASSES, rng.integers(200, 1000), p=shares)
    return (centres[labels] + rng.normal(size=(len(labels), FEATURES))).astype("float32"), labels


def loss_of(model: Model, x: np.ndarray, y: np.ndarray) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(net.apply(model, x), y).mean()


@jax.jit
def step(model: Model, state: Any, x: np.ndarray, y: np.ndarray, lr: float) -> tuple[Any, ...]:
    loss, gradients = jax.value_and_grad(loss_of)(model, x, y)
    updates, state = optax.adam(lr).update(gradients, state)
    return optax.apply_updates(model, updates), state, loss


@app.init  # on the coordinator: the first model
def init(ctx: redpoll.Context) -> Model:
    return jax.jit(net.init)(jax.random.key(ctx.seed), np.zeros((1, FEATURES), "float32"))


@app.train  # on each client: only what this returns leaves it
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    (x, y), lr, losses = load(ctx.client), ctx.config.get("lr", 0.001), []
    state = ctx.state.get("optimiser") or optax.adam(lr).init(model)
    # Whole batches only, since JAX compiles the step again for each new shape.
    batches = np.random.permutation(len(y))[: len(y) // BATCH * BATCH].reshape(-1, BATCH)
    for batch in batches:
        model, state, loss = step(model, state, x[batch], y[batch], lr)
        losses.append(loss)
    ctx.state["optimiser"] = state
    return redpoll.Update(model, samples=batches.size, metrics={"loss": np.mean(losses)})


@app.test  # on the coordinator, with each round's new model
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    x, y = load(None)
    return {"accuracy": np.mean(np.argmax(net.apply(model, x), axis=1) == y)}


@app.export  # at the end: flax.serialization.msgpack_restore reads it
def export(model: Model, folder: Path, ctx: redpoll.Context) -> None:
    (folder / "model.msgpack").write_bytes(flax.serialization.to_bytes(model))


if __name__ == "__main__":
    for r in redpoll.Run(app, clients=10).rounds(20):
        print(r.number, r.metrics)
