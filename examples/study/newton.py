"""Logistic regression by Newton's method, which gives the fit of the pooled table in a few rounds.

python examples/study/patients.py
redpoll run examples/study/newton.py --clients north,south,east --rounds 20 --out runs/newton

`init` asks for the pooled means and deviations, so that all sites scale their columns alike. A
round sums the sites' gradients and Hessians. The run stops when the steps have become tiny.
"""

import numpy as np
import patients
import redpoll
from redpoll.metrics import AUC, Confusion, Moments

Model = dict[str, np.ndarray]
COLUMNS = ["age", "bmi", "marker"]

app = redpoll.App(version="1")


def predict(model: Model, ctx: redpoll.Context) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The site's scaled rows, outcomes and predicted chances. A missing value gets the mean."""
    table = patients.read(ctx)
    scaled = ((table[COLUMNS] - model["mean"]) / model["std"]).fillna(0)
    x = np.column_stack([np.ones(len(table)), scaled])
    return x, table["responded"].to_numpy(), 1 / (1 + np.exp(-x @ model["weights"]))


@app.query
def moments(value: None, ctx: redpoll.Context) -> Moments:
    return Moments(patients.read(ctx)[COLUMNS])


@app.query
def derivatives(model: Model, ctx: redpoll.Context) -> tuple[np.ndarray, np.ndarray]:
    x, y, p = predict(model, ctx)
    return x.T @ (p - y), x.T * (p * (1 - p)) @ x


@app.init
def init(ctx: redpoll.Context) -> Model:
    pooled = ctx.server.ask("moments").sum()
    return {"mean": pooled.mean, "std": pooled.std, "weights": np.zeros(1 + len(COLUMNS))}


@app.round
def newton(model: Model, server: redpoll.Server) -> Model:
    gradient, hessian = server.ask("derivatives", model).sum()
    step = np.linalg.solve(hessian, gradient)
    server.log("step", np.abs(step).max())
    if np.abs(step).max() < 1e-8:
        server.stop()
    return model | {"weights": model["weights"] - step}


@app.evaluate
def evaluate(model: Model, ctx: redpoll.Context) -> redpoll.Score:
    _, y, p = predict(model, ctx)
    return redpoll.Score(
        len(y), {"auc": AUC(y, p), "accuracy": Confusion(y, (p > 0.5).astype(int), 2)}
    )
