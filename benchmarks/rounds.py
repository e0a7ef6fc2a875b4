"""What a simulated client costs, and the coordinator's peak memory."""

import resource
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from typing import Any

import numpy as np
import redpoll
from measure import at_most, chosen, figure, finish, heading, launched

app = redpoll.App()


@app.train
def train(model: Any, ctx: redpoll.Context) -> redpoll.Update:
    return redpoll.Update(model, samples=1)


def round_seconds(run: redpoll.Run, rounds: int) -> tuple[float, float]:
    """The median time from commit to commit, and how much of it comes before the commit.

    The first round is left out, since it starts the workers.
    """
    ends, seconds = zip(
        *((time.perf_counter(), r.seconds) for r in run.rounds(rounds)), strict=True
    )
    return statistics.median(b - a for a, b in pairwise(ends)), statistics.median(seconds[1:])


def coordinator(clients: int, model: str) -> None:
    times = round_seconds(redpoll.Run(app, clients, model=model), 5)
    unit = 2**20 if sys.platform == "darwin" else 2**10
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit, *times)


def simulated(clients: int, model: str) -> tuple[float, float, float]:
    """The coordinator's peak in MiB and `round_seconds`, from a process of its own."""
    command = launched([sys.executable, __file__, "--coordinator", str(clients), model])
    peak, time, uncommitted, _ = map(float, subprocess.check_output(command, timeout=900).split())
    return peak, time, uncommitted


def hand_loop(model: dict[str, Any], clients: int) -> float:
    """A client's seconds in a researcher's own loop, which copies the model and sums the copies."""
    sums = {name: np.zeros_like(tensor) for name, tensor in model.items()}
    start = time.perf_counter()
    for _ in range(clients):
        for name, tensor in model.items():
            sums[name] += tensor.copy()
    return (time.perf_counter() - start) / clients


def beside_a_hand_loop(name: str, path: str, clients: int) -> float:
    """Gives the coordinator's peak in MiB."""
    from workloads import weights

    heading(f"Rounds with {name} and {clients} clients that return what they get")
    model = weights(path)
    before = [hand_loop(model, clients) for _ in range(2)]
    peak, time, uncommitted = simulated(clients, path)
    loop = statistics.median([*before, *(hand_loop(model, clients) for _ in range(2))])
    figure("a round", time, "s", f"peak {peak:,.0f} MiB")
    figure("a client", time / clients * 1e3, "ms")
    figure("a client, without the commit", uncommitted / clients * 1e3, "ms")
    figure("a client in a researcher's own loop", loop * 1e3, "ms")
    at_most(f"{clients} of {name}, as a multiple of that loop", time / clients / loop, "x", 1.5)
    return peak


def main(only: list[str]) -> None:
    # Not at the top, where it would count towards the coordinator's peak.
    from workloads import resnet18_path, resnet50_path

    if "resnet18" in only:
        for clients in (8, 32, 80):
            peak = beside_a_hand_loop("ResNet-18", resnet18_path(), clients)
            at_most(f"coordinator's peak RSS, {clients} clients", peak, "MiB", 340)
    if "resnet50" in only:
        for clients in (16, 80):
            beside_a_hand_loop("ResNet-50", resnet50_path(), clients)
    if "tiny" in only:
        tiny_clients()


def tiny_clients() -> None:
    heading("Rounds with 650 parameters and 10,000 clients that return what they get")
    model = {"weight": np.zeros((10, 64), np.float32), "bias": np.zeros(10, np.float32)}
    time, _ = round_seconds(redpoll.Run(app, 10_000, model=model), 6)
    at_most("a client, NumPy", time / 10_000 * 1e6, "µs", 200)

    import torch

    tensors = {name: torch.from_numpy(x) for name, x in model.items()}
    time, _ = round_seconds(redpoll.Run(app, 10_000, model=tensors), 6)
    at_most("a client, PyTorch", time / 10_000 * 1e6, "µs", 200)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--coordinator"]:
        coordinator(int(sys.argv[2]), sys.argv[3])
    else:
        main(chosen("resnet18", "resnet50", "tiny"))
        finish()
