"""What a server optimiser adds to FedAvg, beside one plain pass over the model and its state."""

import statistics

import numpy as np
import redpoll
from measure import at_most, figure, finish, heading, seconds
from workloads import noisy, resnet18

# How many arrays of the model's size each reads and writes: the model, and its moments.
ARRAYS = {"fedavgm": 2, "fedadagrad": 2, "fedadam": 3, "fedyogi": 3}


def main() -> None:
    heading("Server optimisers, 32 ResNet-18 updates in memory")
    base = resnet18()
    updates = noisy(base, 32)
    flat = [np.concatenate([v.ravel() for v in base.values()]) for _ in range(3)]
    names = ["fedavg", *ARRAYS]
    aggregators = {name: redpoll.Aggregator(name, base, memory=4 << 30) for name in names}
    steps: dict[str, list[float]] = {name: [] for name in names}
    passes: dict[str, list[float]] = {name: [] for name in ARRAYS}
    for _ in range(16):
        for name, aggregator in aggregators.items():
            for peer, (model, n) in enumerate(updates):
                aggregator.contribute(str(peer), model, n)
            steps[name].append(seconds(aggregator.aggregate))
        for name, count in ARRAYS.items():
            passes[name].append(seconds(lambda: [x + 1 for x in flat[:count]]))  # noqa: B023

    # The first rounds have no state to read, and take the memory for it.
    times = {name: statistics.median(times[2:]) * 1e3 for name, times in steps.items()}
    figure("fedavg", times["fedavg"], "ms")
    for name in ARRAYS:
        one_pass = statistics.median(passes[name]) * 1e3
        at_most(
            f"{name} adds (target: one NumPy pass)", times[name] - times["fedavg"], "ms", one_pass
        )


if __name__ == "__main__":
    main()
    finish()
