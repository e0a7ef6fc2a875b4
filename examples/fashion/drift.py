"""Trains on very uneven clients with FedAvg, FedNova and SCAFFOLD, and plots their accuracy.

python examples/fashion/drift.py
"""

import argparse
from pathlib import Path

import fednova
import plots
import redpoll
import scaffold
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

CLIENTS = 20
APPS = {"fedavg": fednova.app, "scaffold": scaffold.app, "fednova": fednova.app}
# Each panel's config, its cap on a client's weight, and its strategies. With equal steps, FedNova
# is FedAvg.
PANELS = {
    "20 steps each, equal weights": ({"steps": 20}, 1, ["fedavg", "scaffold"]),
    "One epoch each, weights by samples": ({"epochs": 1}, None, list(APPS)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--images", type=int, default=60_000)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("runs/drift.png"))
    arguments = parser.parse_args()

    figure = Figure(figsize=(10, 4.5), dpi=110, layout="constrained")
    figure.suptitle(f"Fashion-MNIST, on {CLIENTS} very uneven clients")
    figure.supylabel("test accuracy", size="medium")
    for axes, title in zip(figure.subplots(1, 2, sharey=True), PANELS, strict=True):
        config, max_samples, strategies = PANELS[title]
        print(title)
        for strategy in strategies:
            run = redpoll.Run(
                APPS[strategy],
                CLIENTS,
                strategy=strategy,
                seed=arguments.seed,
                config={**config, "images": arguments.images},
                max_samples=max_samples,
                runner=redpoll.LocalRunner(arguments.workers),
            )
            curve = [r.metrics["test.accuracy"] for r in run.rounds(arguments.rounds)]
            print(f"  {strategy:12}{curve[-1]:.1%}")
            axes.plot(range(1, len(curve) + 1), curve, label=f"{strategy} ({curve[-1]:.1%})")
        axes.set(xlabel="round", title=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    plots.save(figure, arguments.out)


if __name__ == "__main__":
    main()
