"""A Keras network learns three classes, from clients that each see mostly one of them.

redpoll run app.py --clients 10 --rounds 20
"""

import os
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")  # or "torch"; Keras reads it when it is imported

import keras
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
    labels = rng.choice(CLASSES, 32 * rng.integers(6, 30), p=shares)
    return centres[labels] + rng.normal(size=(len(labels), FEATURES)), labels


@app.setup  # once in each process, so that the network is compiled once: the result is ctx.cache
def setup(ctx: redpoll.Context) -> tuple[keras.Model, list[np.ndarray]]:
    # Each layer has a name, since those that Keras makes up depend on what else a process has made.
    layers = [
        keras.Input([FEATURES]),
        keras.layers.Dense(32, activation="relu", name="hidden"),
        keras.layers.BatchNormalization(momentum=0.9, name="norm"),
        keras.layers.Dropout(0.1, name="dropout"),
        keras.layers.Dense(CLASSES, activation="softmax", name="scores"),
    ]
    net = keras.Sequential(layers, name="net")
    net.compile(keras.optimizers.Adam(), "sparse_categorical_crossentropy", metrics=["accuracy"])
    net.optimizer.build(net.trainable_variables)
    return net, optimiser_state(net)


def optimiser_state(net: keras.Model) -> list[np.ndarray]:
    return [variable.numpy() for variable in net.optimizer.variables]


def weights(net: keras.Model) -> Model:
    """By name, so that Redpoll knows moving_mean and moving_variance for buffers."""
    return {weight.path: weight.numpy() for weight in net.weights}


def loaded(model: Model, ctx: redpoll.Context) -> keras.Model:
    net, _ = ctx.cache
    net.set_weights([model[weight.path] for weight in net.weights])
    return net


@app.init  # on the coordinator: the first model
def init(ctx: redpoll.Context) -> Model:
    return weights(ctx.cache[0])


@app.train  # on each client: only what this returns leaves it
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    net, (x, y) = loaded(model, ctx), load(ctx.client)
    # Clients that share a process share the network, so its optimiser and random state are set too.
    net.optimizer.set_weights(ctx.state.get("optimiser", ctx.cache[1]))
    net.optimizer.learning_rate = ctx.config.get("lr", 0.001)
    for variable in net.variables:
        if variable.name == "seed_generator_state":
            variable.assign(np.array([np.random.randint(2**31), 0], variable.dtype))
    order = np.random.permutation(len(y))  # fit would shuffle alike in every round
    history = net.fit(x[order], y[order], batch_size=32, shuffle=False, verbose=0).history
    ctx.state["optimiser"] = optimiser_state(net)
    return redpoll.Update(weights(net), samples=len(y), metrics={"loss": history["loss"][-1]})


@app.test  # on the coordinator, with each round's new model
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    return loaded(model, ctx).evaluate(*load(None), verbose=0, return_dict=True)


@app.export  # at the end: keras.saving.load_model reads it
def export(model: Model, folder: Path, ctx: redpoll.Context) -> None:
    net = loaded(model, ctx)
    net.optimizer.set_weights(ctx.cache[1])  # or the file would hold a client's optimiser
    net.save(folder / "model.keras")


if __name__ == "__main__":
    for r in redpoll.Run(app, clients=10).rounds(20):
        print(r.number, r.metrics)
