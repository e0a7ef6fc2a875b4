"""The robust strategies beside Flower's, and how their time grows with the updates."""

from functools import partial

import numpy as np
import redpoll
from flwr.server.strategy import aggregate as flower
from measure import at_least, figure, finish, heading, medians, seconds
from workloads import noisy, resnet18

PEERS = {
    "median": flower.aggregate_median,
    "trimmed-mean:trim=0.2": lambda lists: flower.aggregate_trimmed_avg(lists, 0.2),
    "krum:faulty=4": lambda lists: flower.aggregate_krum(lists, 4, 0),
}


def beside_flower() -> None:
    heading("Robust strategies, 32 ResNet-18 updates in memory")
    updates = noisy(resnet18(), 32)
    lists = [(list(model.values()), n) for model, n in updates]
    for strategy, peer in PEERS.items():
        results = []
        theirs = seconds(lambda: results.extend(peer(lists)))  # noqa: B023
        for a, b in zip(redpoll.aggregate(updates, strategy).model.values(), results, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)
        ours = medians({"": partial(redpoll.aggregate, updates, strategy)}, runs=5)[""]
        figure(f"{strategy}, Flower", theirs * 1e3, "ms")
        figure(f"{strategy}, Redpoll", ours * 1e3, "ms")
        at_least(f"{strategy} against Flower", theirs / ours, "x", 30)
    bulyan = medians({"": partial(redpoll.aggregate, updates, "bulyan:faulty=4")}, runs=3)[""]
    figure("bulyan:faulty=4, Redpoll", bulyan * 1e3, "ms")


def growth() -> None:
    updates = noisy({"weight": np.zeros(100_000, np.float32)}, 1000)
    for count in (32, 320, 1000):
        heading(f"{count:,} updates of 100,000 float32")
        strategies = ["fedavg", *PEERS, "bulyan:faulty=4"]
        works = {name: partial(redpoll.aggregate, updates[:count], name) for name in strategies}
        for name, time in medians(works, runs=3).items():
            figure(name, time * 1e3, "ms")


if __name__ == "__main__":
    beside_flower()
    growth()
    finish()
