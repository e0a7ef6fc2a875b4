"""Plots accuracy against ε, for records at five sites and for whole clients among a thousand."""

import argparse
from pathlib import Path

import plots
import private_clients
import private_records
import redpoll
from matplotlib.figure import Figure


def for_records(epsilon: float, share: float) -> redpoll.Round:
    rounds = max(1, round(10 * share))
    config = {"epsilon": epsilon, "rounds": rounds}
    *_, last = redpoll.Run(private_records.app, 5, config=config, secure=True).rounds(rounds)
    return last


def for_clients(epsilon: float | None, share: float) -> redpoll.Round:
    rounds, privacy = max(1, round(100 * share)), None
    if epsilon is not None:
        # With more noise, a smaller clip does better.
        clip = min(0.5, 1.5 / redpoll.privacy.noise(epsilon, 0.2, rounds, 1e-5))
        privacy = redpoll.Privacy(epsilon=epsilon, clip=clip, rounds=rounds)
    settings = {"fraction": 0.2, "privacy": privacy, "evaluate_every": rounds}
    *_, last = redpoll.Run(private_clients.app, 1000, **settings).rounds(rounds)
    return last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.1, 0.3, 1, 3, 8])
    parser.add_argument("--share", type=float, default=1, help="of the usual rounds")
    parser.add_argument("--out", type=Path, default=Path("runs/epsilon.png"))
    arguments = parser.parse_args()

    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for label, train in [("records, at 5 sites", for_records), ("clients, of 1,000", for_clients)]:
        rounds = [train(epsilon, arguments.share) for epsilon in arguments.epsilons]
        points = [(r.epsilon, r.metrics["test.accuracy"]) for r in rounds]
        for epsilon, accuracy in points:
            print(f"{label:24}epsilon {epsilon:5.2f}  {accuracy:.1%}", flush=True)
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    accuracy = for_clients(None, arguments.share).metrics["test.accuracy"]
    print(f"{'1,000 clients, no noise':39}{accuracy:.1%}")
    axes.axhline(accuracy, color="grey", linestyle="--", label="1,000 clients, no noise")
    axes.set(xscale="log", xlabel="ε at δ = 1e-5", ylabel="test accuracy")
    axes.set_xticks(arguments.epsilons, [f"{epsilon:g}" for epsilon in arguments.epsilons])
    axes.set_title("Fashion-MNIST, with a linear model")
    plots.save(figure, arguments.out, title="protected")


if __name__ == "__main__":
    main()
