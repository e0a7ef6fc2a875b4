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
from measure import at_most, figure, finish, heading

app = redpoll.App()


@app.train
def train(model: Any, ctx: redpoll.Context) -> redpoll.Update:
    return redpoll.Update(model, samples=1)


def round_seconds(run: redpoll.Run, rounds: int) -> float:
    """The median time from commit to commit, which leaves out starting the workers."""
    ends = [time.perf_counter() for _ in run.rounds(rounds)]
    return statistics.median(b - a for a, b in pairwise(ends))


def coordinator(clients: int, model: str) -> None:
    time = round_seconds(redpoll.Run(app, clients, model=model), 4)
    unit = 2**20 if sys.platform == "darwin" else 2**10
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit, time)


def main() -> None:
    from workloads import resnet18_path

    heading("Rounds with ResNet-18 and clients that return what they get")
    for clients in (8, 80):
        command = [sys.executable, __file__, str(clients), resnet18_path()]
        peak, time = map(float, subprocess.check_output(command, timeout=900).split())
        at_most(f"coordinator's peak RSS, {clients} clients", peak, "MiB", 340)
        figure(f"a round, {clients} clients", time, "s")

    heading("Rounds with 10,000 such clients and 650 parameters")
    model = {"weight": np.zeros((10, 64), np.float32), "bias": np.zeros(10, np.float32)}
    time = round_seconds(redpoll.Run(app, 10_000, model=model), 6)
    at_most("a client, NumPy", time / 10_000 * 1e6, "µs", 200)

    import torch

    tensors = {name: torch.from_numpy(x) for name, x in model.items()}
    time = round_seconds(redpoll.Run(app, 10_000, model=tensors), 6)
    at_most("a client, PyTorch", time / 10_000 * 1e6, "µs", 200)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        coordinator(int(sys.argv[1]), sys.argv[2])
    else:
        main()
        finish()
