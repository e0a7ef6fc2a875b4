"""SCAFFOLD with two calls in each round. A test can hold the round between them.

To write its sample: `python -m samples.scaffold samples/server-v1`.
"""

import sys
import time
from pathlib import Path

import numpy as np
import redpoll
from redpoll import metrics

app = redpoll.App(version="sample")
STEPS, RATE = 4, 0.05


@app.query
def size(value, ctx):
    return metrics.Sum([1, ctx.index + 1])


@app.init
def init(ctx):
    # A site is one of `server.clients`, so the clients are counted by a query.
    count, total = ctx.server.ask("size").sum().value.tolist()
    ctx.server.config |= {"count": count, "total": total}
    return np.zeros(ctx.config.get("size", 5), np.float32)


@app.train
def train(model, ctx):
    centre = np.random.default_rng(ctx.index).normal(size=model.shape).astype("f")
    own, x = ctx.state.get("c", 0 * model), model.copy()
    for _ in range(STEPS):
        noise = np.random.randn(len(x)).astype("f") / ctx.config["total"]
        x -= RATE * ((ctx.index + 1) * (x - centre) + noise - own + ctx.extra)
    change = (model - x) / (STEPS * RATE) - ctx.extra
    ctx.state |= {"c": own + change, "calls": ctx.state.get("calls", 0) + 1}
    reported = {"calls": ctx.state["calls"], "x": metrics.Moments(x[:5])}
    return redpoll.Update(x, ctx.index + 1, reported, extra=change)


@app.round
def scaffold(model, server):
    for step in range(2):
        wait_if_held(step)
        c = server.state.get("c", 0 * model)
        replies = server.train(model, extra=c)
        server.state["c"] = c + replies.sum() / server.config["count"]
        model = replies.aggregate()
    server.log("before", server.last.pooled["train.x"].mean if server.last else 0)
    return model


def wait_if_held(step):
    while step and Path("hold").exists():
        Path("between-calls").touch()
        time.sleep(0.01)


def play(out, last):
    run = redpoll.Run(app, 4, fraction=0.75, out=out, runner=redpoll.LocalRunner(0))
    list(run.rounds(last))
    return run


def aggregator():
    made = redpoll.Aggregator()
    made.contribute("a", redpoll.Update(np.ones(1), 2, {"n": metrics.Sum(3)}, extra=[1, "x"]))
    return made


def value():
    """A model that is not named tensors, with a metric of each kind in it."""
    return {
        "trees": b"\0\1",
        "metrics": [
            metrics.Sum([1, 2]),
            metrics.Moments([1, 2, np.nan]),
            metrics.Histogram([1, 5, 9], [0, 2, 6]),
            metrics.Counts(["a", 1, None]),
            metrics.Confusion([0, 1], [1, 1], 2),
            metrics.AUC([0, 1], [0.25, 0.5], bins=4),
            metrics.Survival([1, 2], [1, 0], [1, 2]),
        ],
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    play(folder / "run", 2)
    (folder / "snapshot").write_bytes(aggregator().snapshot())
    grower = redpoll.App()
    grower.round(lambda model, server: value())
    list(redpoll.Run(grower, 1, model=b"", out=folder / "value").rounds(1))
