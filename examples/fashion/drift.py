"""Trains on very uneven clients with FedAvg, FedNova and SCAFFOLD, and plots their accuracy.

python examples/fashion/drift.py
"""

import argparse
from pathlib import Path

import fednova
import redpoll
import scaffold
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

CLIENTS = 20
APPS = {"fedavg": fednova.app, "fednova": fednova.app, "scaffold": scaffold.app}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--images", type=int, default=60_000)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("runs/drift.png"))
    arguments = parser.parse_args()

    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for strategy, app in APPS.items():
        config, runner = {"images": arguments.images}, redpoll.LocalRunner(arguments.workers)
        run = redpoll.Run(
            app, CLIENTS, strategy=strategy, seed=arguments.seed, config=config, runner=runner
        )
        curve = [r.metrics["test.accuracy"] for r in run.rounds(arguments.rounds)]
        print(f"{strategy:12}{curve[-1]:.1%}")
        axes.plot(range(1, len(curve) + 1), curve, label=f"{strategy} ({curve[-1]:.1%})")
    axes.set(xlabel="round", ylabel="test accuracy")
    axes.set_title(f"Fashion-MNIST, on {CLIENTS} very uneven clients")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.out)
    print(f"the plot is in {arguments.out}")


if __name__ == "__main__":
    main()
