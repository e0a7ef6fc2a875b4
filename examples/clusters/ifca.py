"""Clustered training (IFCA, Ghosh et al. 2020): each client trains the model that fits it best.

redpoll run examples/clusters/ifca.py --clients 30 --rounds 30

The data is synthetic: each client follows one of three linear laws, and nobody is told which. The
run's model is a list of models. `--config models=1` is FedAvg, for comparison.
"""

import numpy as np
import redpoll

LAWS, COLUMNS, ROWS = 3, 10, 50

app = redpoll.App(version="1")


def own_data(ctx: redpoll.Context) -> tuple[np.ndarray, np.ndarray]:
    laws = np.random.default_rng(ctx.run_seed).normal(size=(LAWS, COLUMNS))
    rng = np.random.default_rng([ctx.run_seed, 1 + ctx.index])
    x = rng.normal(size=(ROWS + ctx.index, COLUMNS))
    return x, x @ laws[ctx.index % LAWS] + rng.normal(scale=0.1, size=len(x))


@app.init
def init(ctx: redpoll.Context) -> list[np.ndarray]:
    """Starts each model at the client that the others fit worst. Random ones often share a law."""
    models = []
    for _ in range(ctx.config.get("models", LAWS)):
        replies = ctx.server.ask("losses", models or [np.zeros(COLUMNS)])
        worst = max(replies, key=lambda name: min(replies[name]))
        models.append(ctx.server.ask("own_fit", clients=[worst])[worst])
    return models


@app.round
def ifca(models: list[np.ndarray], server: redpoll.Server) -> list[np.ndarray]:
    replies = server.ask("losses", models, server.pick())
    choices = {name: np.argmin(own) for name, own in replies.items()}
    for cluster, model in enumerate(models):
        members = [name for name, choice in choices.items() if choice == cluster]
        models[cluster] = server.train(model, members).aggregate()
        server.log(f"members.{cluster}", len(members))
    return models


@app.query
def losses(models: list[np.ndarray], ctx: redpoll.Context) -> list[float]:
    x, y = own_data(ctx)
    return [np.mean((x @ model - y) ** 2) for model in models]


@app.query
def own_fit(value: None, ctx: redpoll.Context) -> np.ndarray:
    return np.linalg.lstsq(*own_data(ctx), rcond=None)[0]


@app.train
def train(model: np.ndarray, ctx: redpoll.Context) -> redpoll.Update:
    x, y = own_data(ctx)
    return redpoll.Update(model - 0.5 * x.T @ (x @ model - y) / len(y), samples=len(y))


@app.evaluate
def evaluate(models: list[np.ndarray], ctx: redpoll.Context) -> redpoll.Score:
    return redpoll.Score(len(own_data(ctx)[1]), {"loss": min(losses(models, ctx))})
