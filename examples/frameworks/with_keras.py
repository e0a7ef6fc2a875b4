"""A convolutional network in Keras that adds noise to its images, under momentum on the server.

pip install keras jax scikit-learn
redpoll run examples/frameworks/with_keras.py --clients 5 --rounds 20 --strategy fedavgm

The clients use plain SGD, so they keep no state. Batch norm's statistics get no momentum, since
their names end in moving_mean and moving_variance.
"""

import os
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import digit_images
import keras
import numpy as np
import redpoll

STEPS, BATCH = 10, 32
Model = dict[str, np.ndarray]

app = redpoll.App(version="1")


@app.setup
def setup(ctx: redpoll.Context) -> keras.Model:
    images = keras.Input([8, 8, 1])
    x = keras.layers.GaussianNoise(0.1)(images)
    x = keras.layers.Conv2D(16, 3, padding="same", name="conv")(x)
    x = keras.layers.BatchNormalization(momentum=0.9, name="norm")(x)
    x = keras.layers.Flatten()(keras.layers.ReLU()(x))
    net = keras.Model(images, keras.layers.Dense(10, activation="softmax", name="scores")(x))
    net.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    net.optimizer.build(net.trainable_variables)
    return net


def loaded(model: Model, ctx: redpoll.Context) -> keras.Model:
    ctx.cache.set_weights([model[weight.path] for weight in ctx.cache.weights])
    return ctx.cache


def weights(net: keras.Model) -> Model:
    return {weight.path: weight.numpy() for weight in net.weights}


@app.init
def init(ctx: redpoll.Context) -> Model:
    return weights(ctx.cache)


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    net, (x, y) = loaded(model, ctx), digit_images.of_client(ctx)
    # The layer of noise keeps random state, which the process's last client has left there.
    for variable in net.variables:
        if variable.name == "seed_generator_state":
            variable.assign(np.array([np.random.randint(2**31), 0], variable.dtype))
    drawn = np.random.choice(len(y), STEPS * BATCH)
    history = net.fit(x[drawn], y[drawn], BATCH, shuffle=False, verbose=0).history
    return redpoll.Update(weights(net), len(y), {"loss": history["loss"][-1]})


@app.test
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    return loaded(model, ctx).evaluate(*digit_images.for_testing(), verbose=0, return_dict=True)


@app.export
def export(model: Model, folder: Path, ctx: redpoll.Context) -> None:
    loaded(model, ctx).save(folder / "model.keras")
