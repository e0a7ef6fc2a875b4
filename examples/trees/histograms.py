"""Boosted trees from pooled histograms: the trees that XGBoost would grow on the pooled table.

redpoll run examples/trees/histograms.py --clients 8 --rounds 30

A round grows one tree, with one query for each level. Clients send only sums: of the loss's first
and second derivatives, for each node, column and bin. A tree is a list of its levels' splits, and
its leaves. The children of a level's node i are the next level's nodes 2i and 2i + 1.
"""

from typing import Any

import numpy as np
import redpoll
import synthetic
from redpoll.metrics import AUC, Histogram, Moments
from scipy.special import expit

Model = dict[str, Any]
Splits = list[tuple[np.ndarray, np.ndarray]]
# XGBoost calls them max_bin, max_depth, eta, lambda and min_child_weight.
BINS, DEPTH, ETA, L2, MIN_WEIGHT = 64, 5, 0.3, 1.0, 1.0

app = redpoll.App(version="1")
app.setup(synthetic.setup)


def binned(x: np.ndarray, model: Model) -> np.ndarray:
    return np.column_stack(list(map(np.searchsorted, model["cuts"], x.T)))


def nodes(bins: np.ndarray, splits: Splits) -> np.ndarray:
    """The node that each row reaches below these levels."""
    node = np.zeros(len(bins), int)
    for column, last_left in splits:
        node = 2 * node + (bins[np.arange(len(bins)), column[node]] > last_left[node])
    return node


def predict(bins: np.ndarray, model: Model) -> np.ndarray:
    steps = (leaves[nodes(bins, splits)] for splits, leaves in model["trees"])
    return expit(sum(steps, np.zeros(len(bins))))


@app.query
def moments(value: None, ctx: redpoll.Context) -> Moments:
    return Moments(ctx.cache[ctx.index]["train"][0])


@app.query
def histograms(edges: np.ndarray, ctx: redpoll.Context) -> list[Histogram]:
    return list(map(Histogram, ctx.cache[ctx.index]["train"][0].T, edges))


@app.query
def derivatives(value: tuple[Model, Splits], ctx: redpoll.Context) -> np.ndarray:
    (model, splits), (x, y) = value, ctx.cache[ctx.index]["train"]
    bins = binned(x, model)
    p, sums = predict(bins, model), np.zeros((2, 2 ** len(splits), x.shape[1], BINS))
    cells = nodes(bins, splits)[:, None], np.arange(x.shape[1]), bins
    np.add.at(sums[0], cells, (p - y)[:, None])
    np.add.at(sums[1], cells, (p * (1 - p))[:, None])
    return sums


@app.init
def init(ctx: redpoll.Context) -> Model:
    """Cuts each column into bins that hold about equal shares of all clients' rows."""
    pooled = ctx.server.ask("moments").sum()
    fine = np.linspace(pooled.mean - 6 * pooled.std, pooled.mean + 6 * pooled.std, 1000, axis=1)
    columns = ctx.server.ask("histograms", fine).sum()
    cuts = [[column.quantile(i / BINS) for i in range(1, BINS)] for column in columns]
    return {"cuts": np.array(cuts), "trees": []}


def best_splits(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each node's column, and the last bin that goes left. If no split gains, all bins go left."""
    left, whole = sums.cumsum(axis=-1), sums.sum(axis=-1, keepdims=True)
    right = whole - left
    on_left, on_right, unsplit = (g**2 / (h + L2) for g, h in (left, right, whole))
    is_allowed = np.minimum(left[1], right[1]) >= MIN_WEIGHT
    gains = np.where(is_allowed, on_left + on_right - unsplit, 0).reshape(sums.shape[1], -1)
    # In float32, as in XGBoost, so that rounding doesn't decide between two equal gains.
    column, last_left = np.divmod(gains.astype(np.float32).argmax(axis=1), BINS)
    return column, np.where(gains.max(axis=1) > 0, last_left, BINS)


@app.round
def grow(model: Model, server: redpoll.Server) -> Model:
    splits = []
    for _ in range(DEPTH):
        splits.append(best_splits(server.ask("derivatives", (model, splits)).sum()))
    # Any one column's bins hold all of a leaf's rows.
    g, h = server.ask("derivatives", (model, splits)).sum()[:, :, 0].sum(axis=-1)
    model["trees"].append((splits, -ETA * g / (h + L2)))
    return model


@app.evaluate
def evaluate(model: Model, ctx: redpoll.Context) -> redpoll.Score:
    x, y = ctx.cache[ctx.index]["held"]
    return redpoll.Score(len(y), {"auc": AUC(y, predict(binned(x, model), model))})
