"""Logistic regression with scikit-learn, on each site's own table.

python examples/tables/make_tables.py
redpoll run examples/tables/app.py --clients north,south,east --rounds 10

A site reads NAME.csv, or the file that its worker has as `--set table=FILE`. The last column is the
label. All sites must scale their columns alike, so the first round only averages their moments.
"""

import numpy as np
import redpoll
from sklearn.linear_model import SGDClassifier

Model = dict[str, np.ndarray]

app = redpoll.App(version="1")


def rows(ctx: redpoll.Context, held_out: bool) -> tuple[np.ndarray, np.ndarray]:
    """Every fourth row, or the others."""
    table = np.loadtxt(ctx.config.get("table", f"{ctx.client}.csv"), delimiter=",", skiprows=1)
    table = table[(np.arange(len(table)) % 4 == 0) == held_out]
    return table[:, :-1], table[:, -1]


def scaled(x: np.ndarray, model: Model) -> np.ndarray:
    return (x - model["mean"]) / np.sqrt(np.maximum(model["square"] - model["mean"] ** 2, 1e-12))


def classifier(model: Model, ctx: redpoll.Context) -> SGDClassifier:
    made = SGDClassifier("log_loss", learning_rate="constant", eta0=0.01, random_state=ctx.seed)
    made.coef_, made.intercept_, made.classes_ = model["coef"], model["intercept"], np.arange(2)
    return made


@app.init
def init(ctx: redpoll.Context) -> Model:
    columns = ctx.config.get("columns", 30)
    moments = {"mean": np.zeros(columns), "square": np.ones(columns)}
    return {"coef": np.zeros((1, columns)), "intercept": np.zeros(1), **moments}


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    x, y = rows(ctx, held_out=False)
    if ctx.round == 1:
        model.update(mean=x.mean(axis=0), square=(x**2).mean(axis=0))
    else:
        fitted = classifier(model, ctx).partial_fit(scaled(x, model), y)
        model.update(coef=fitted.coef_, intercept=fitted.intercept_)
    return redpoll.Update(model, samples=len(y))


@app.evaluate
def evaluate(model: Model, ctx: redpoll.Context) -> redpoll.Score:
    x, y = rows(ctx, held_out=True)
    return redpoll.Score(len(y), {"accuracy": classifier(model, ctx).score(scaled(x, model), y)})
