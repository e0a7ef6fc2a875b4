"""A convolutional network in Flax NNX, with batch norm, dropout and a schedule over all rounds.

pip install flax optax scikit-learn
redpoll run examples/frameworks/with_flax.py --clients 5 --rounds 20
"""

from pathlib import Path
from typing import Any

import digit_images
import flax
import jax
import numpy as np
import optax
import redpoll
from flax import nnx

STEPS, ROUNDS, BATCH = 10, 20, 32
Model = dict[str, Any]

app = redpoll.App(version="1")
# The count of steps is part of the optimiser's state, so the schedule goes on with that.
optimiser = optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.01, STEPS, STEPS * ROUNDS))


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2)
        self.scores = nnx.Linear(8 * 8 * 16, 10, rngs=rngs)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        x = nnx.relu(self.norm(self.conv(x), use_running_average=rngs is None))
        return self.scores(self.dropout(x.reshape(len(x), -1), deterministic=not rngs, rngs=rngs))


def model_of(net: Network) -> Model:
    """Plain dicts of arrays. Under a server's optimiser, give --buffers 'statistics.*'."""
    parameters, statistics = map(nnx.to_pure_dict, nnx.state(net, nnx.Param, nnx.BatchStat))
    return {"parameters": parameters, "statistics": statistics}


def network_of(model: Model) -> Network:
    net = nnx.eval_shape(lambda: Network(nnx.Rngs(0)))
    nnx.update(net, model["parameters"], model["statistics"])
    return net


@jax.jit
def step(model: Model, state: Any, x: jax.Array, y: jax.Array, key: jax.Array) -> tuple[Any, ...]:
    def loss_of(parameters: Model) -> tuple[jax.Array, Model]:
        net = network_of(model | {"parameters": parameters})
        losses = optax.softmax_cross_entropy_with_integer_labels(net(x, nnx.Rngs(key)), y)
        return losses.mean(), model_of(net)

    (loss, after), gradients = jax.value_and_grad(loss_of, has_aux=True)(model["parameters"])
    updates, state = optimiser.update(gradients, state, model["parameters"])
    return after | {"parameters": optax.apply_updates(model["parameters"], updates)}, state, loss


@app.init
def init(ctx: redpoll.Context) -> Model:
    return model_of(Network(nnx.Rngs(ctx.seed)))


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    (x, y), losses = digit_images.of_client(ctx), []
    state = ctx.state.get("optimiser") or optimiser.init(model["parameters"])
    # NumPy's generator follows ctx.seed, and unlike that it is secret under --secret-seed.
    for key in jax.random.split(jax.random.key(np.random.randint(2**31)), STEPS):
        batch = np.random.choice(len(y), BATCH)
        model, state, loss = step(model, state, x[batch], y[batch], key)
        losses.append(loss)
    ctx.state["optimiser"] = state
    return redpoll.Update(model, len(y), {"loss": np.mean(losses)})


@app.test
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    x, y = digit_images.for_testing()
    return {"accuracy": np.mean(np.argmax(network_of(model)(x), axis=1) == y)}


@app.export
def export(model: Model, folder: Path, ctx: redpoll.Context) -> None:
    (folder / "model.msgpack").write_bytes(flax.serialization.to_bytes(model))
