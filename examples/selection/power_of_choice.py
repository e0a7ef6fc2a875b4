"""Power of choice (Cho, Wang and Joshi 2020): of a round's candidates, those with most loss train.

redpoll run examples/selection/power_of_choice.py --clients 30 --fraction 0.5 --rounds 20

`--fraction` draws the candidates, and `--config chosen=3` says how many of them train. So
`--fraction 0.1` trains three at random, for comparison. The model is a softmax regression on
scikit-learn's digits, of which each client has an uneven share.
"""

import numpy as np
import redpoll
from scipy.special import log_softmax, softmax
from sklearn.datasets import load_digits

Samples = tuple[np.ndarray, np.ndarray]

app = redpoll.App(version="1")


@app.setup
def setup(ctx: redpoll.Context) -> list[Samples]:
    x, y = load_digits(return_X_y=True)
    parts = redpoll.partition.dirichlet(y, ctx.clients, alpha=0.3, seed=ctx.run_seed)
    return [(x[own] / 16, y[own]) for own in parts]


@app.init
def init(ctx: redpoll.Context) -> np.ndarray:
    return 0.01 * np.random.randn(64, 10)


@app.round
def power_of_choice(model: np.ndarray, server: redpoll.Server) -> np.ndarray:
    scores = server.evaluate(model, server.pick())
    worst_first = sorted(scores, key=lambda name: -scores[name].metrics["loss"])
    return server.train(model, worst_first[: server.config.get("chosen", 3)]).aggregate()


@app.train
def train(model: np.ndarray, ctx: redpoll.Context) -> redpoll.Update:
    x, y = ctx.cache[ctx.index]
    for _ in range(5):
        model -= 0.2 * x.T @ (softmax(x @ model, axis=1) - np.eye(10)[y]) / len(y)
    return redpoll.Update(model, samples=len(y))


@app.evaluate
def evaluate(model: np.ndarray, ctx: redpoll.Context) -> redpoll.Score:
    x, y = ctx.cache[ctx.index]
    logs = log_softmax(x @ model, axis=1)
    loss, accuracy = -logs[np.arange(len(y)), y].mean(), (logs.argmax(axis=1) == y).mean()
    return redpoll.Score(len(y), {"loss": loss, "accuracy": accuracy})
