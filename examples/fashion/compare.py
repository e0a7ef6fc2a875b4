"""Trains app.py under each strategy, and plots their accuracy."""

import argparse
from pathlib import Path

import plots
import redpoll
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from poisoned import app

CLIENTS = 20
STRATEGIES = ["fedavg", "median", "trimmed-mean:trim=0.2", "krum:faulty=4", "bulyan:faulty=4"]


def accuracies(strategy: str, rounds: int, poison: bool) -> list[float]:
    # A model that has been ruined makes its clients return NaN, and they are refused.
    run = redpoll.Run(app, CLIENTS, strategy=strategy, config={"poison": poison}, quorum=0.5)
    curve = []
    try:
        for r in run.rounds(rounds):
            curve.append(r.metrics["test.accuracy"])
    except redpoll.RoundFailed as failed:
        print(f"{strategy} broke down in round {failed.round}")
    print(f"{strategy if poison else 'unpoisoned':24}{curve[-1]:.1%}")
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/poisoning.png"))
    arguments = parser.parse_args()

    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for strategy, poison in [("fedavg", False), *((strategy, True) for strategy in STRATEGIES)]:
        curve = accuracies(strategy, arguments.rounds, poison)
        style = {} if poison else {"color": "grey", "linestyle": "--"}
        label = f"{strategy if poison else 'fedavg, nobody poisoned'} ({curve[-1]:.0%})"
        axes.plot(range(1, len(curve) + 1), curve, label=label, **style)
    axes.set(xlabel="round", ylabel="test accuracy", ylim=(0, 1))
    axes.set_title(f"Fashion-MNIST, with {CLIENTS // 5} of {CLIENTS} clients poisoned")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    plots.save(figure, arguments.out, loc="center right", bbox_to_anchor=(1, 0.42))


if __name__ == "__main__":
    main()
