"""scikit-learn's digits as images of 8 by 8, split unevenly among clients."""

import functools

import numpy as np
import redpoll
from sklearn.datasets import load_digits

TEST = 360


@functools.cache
def shuffled() -> tuple[np.ndarray, np.ndarray]:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return (digits.images[order, ..., None] / 16).astype("float32"), digits.target[order]


def of_client(ctx: redpoll.Context) -> tuple[np.ndarray, np.ndarray]:
    x, y = (array[TEST:] for array in shuffled())
    own = redpoll.partition.dirichlet(y, ctx.clients, seed=ctx.run_seed)[ctx.index]
    return x[own], y[own]


def for_testing() -> tuple[np.ndarray, np.ndarray]:
    x, y = shuffled()
    return x[:TEST], y[:TEST]
