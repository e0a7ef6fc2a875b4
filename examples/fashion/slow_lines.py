"""Plots accuracy against the bytes sent under each compression, and against simulated time with
and without asynchronous rounds.

python examples/fashion/slow_lines.py
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import plots
import redpoll
from matplotlib.figure import Figure
from uneven import Model, fit, new_app


class Point(NamedTuple):
    """The bytes or the seconds so far, the accuracy then, and how many updates have led to it."""

    cost: float
    accuracy: float
    updates: float


COMPRESSIONS = {
    "plain": {},
    "int8": {"compress": "int8"},
    "int4": {"compress": "int4"},
    "topk:keep=0.01": {"compress": "topk:keep=0.01"},
}
# In both, 20 of 100 clients train at a time.
TIMINGS = {
    "synchronous": {"fraction": 0.2},
    "asynchronous": {"asynchronous": redpoll.Asynchronous(every=5, concurrency=20)},
}
# For the timings, clients are less uneven and do equal work, so only their speeds set their times.
EQUAL_WORK, GOAL = {"alpha": 0.5, "steps": 20}, 0.8

app = new_app()


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    trained, samples, _ = fit(model, ctx)
    return redpoll.Update(trained, samples)


@app.duration
def duration(ctx: redpoll.Context) -> float:
    """From 1 s for the first client to 10 s for the last."""
    return float(10 ** (ctx.index / (ctx.clients - 1)))


def by_bytes(settings: dict[str, Any], rounds: int, **common: Any) -> list[Point]:
    curve, sent, updates = [], 0, 0
    for r in redpoll.Run(app, 20, **settings, **common).rounds(rounds):
        sent, updates = sent + r.bytes_up, updates + len(r.clients)
        curve.append(Point(sent, r.metrics["test.accuracy"], updates))
    return curve


def by_time(settings: dict[str, Any], seconds: float, **common: Any) -> list[Point]:
    """The accuracy at every tenth second, so that more rounds give no more chances of a peak."""
    curve: list[Point] = []
    accuracy, updates = 0.1, 0
    for r in redpoll.Run(app, 100, **settings, **common).rounds(10**6):
        while (due := 10 * (len(curve) + 1)) < min(r.clock, seconds + 1):
            curve.append(Point(due, accuracy, updates))
        if r.clock > seconds:
            break
        accuracy, updates = r.metrics["test.accuracy"], updates + len(r.clients)
    return curve


def first_at(goal: float, curve: list[Point]) -> Point:
    never = Point(float("inf"), goal, float("inf"))
    return next((point for point in curve if point.accuracy >= goal), never)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("runs/slow-lines.png"))
    arguments = parser.parse_args()
    common = {"seed": arguments.seed, "runner": redpoll.LocalRunner(arguments.workers)}

    figure = Figure(figsize=(10, 4.5), dpi=110, layout="constrained")
    figure.suptitle("Fashion-MNIST, on uneven clients")
    figure.supylabel("test accuracy", size="medium")
    left, right = figure.subplots(1, 2, sharey=True)
    for name, settings in COMPRESSIONS.items():
        sent, accuracies, _ = np.transpose(by_bytes(settings, arguments.rounds, **common))
        print(f"{name:16}{accuracies[-1]:.1%} after {sent[-1] / 1e6:.1f} MB")
        left.plot(sent / 1e6, accuracies, label=f"{name} ({accuracies[-1]:.1%})")
    left.set(xscale="log", xlabel="MB that clients have sent", title="20 clients, compressed")
    for name, settings in TIMINGS.items():
        curve = by_time(settings, arguments.seconds, config=EQUAL_WORK, **common)
        seconds, accuracies, _ = np.transpose(curve)
        needed = first_at(GOAL, curve).cost
        print(f"{name:16}{accuracies[-1]:.1%}, and {GOAL:.0%} after {needed:.0f} s")
        right.plot(seconds, accuracies, label=name)
    right.set(xlabel="simulated seconds", title="20 of 100 clients, whose speeds differ tenfold")
    plots.save(figure, arguments.out)


if __name__ == "__main__":
    main()
