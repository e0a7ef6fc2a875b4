"""What a simulated client costs on a Dask cluster, beside `LocalRunner`, with two workers each."""

import resource
import subprocess
import sys
from typing import Any

import distributed
import numpy as np
import redpoll
from measure import figure, heading
from rounds import round_seconds

app = redpoll.App()


@app.train
def train(model: Any, ctx: redpoll.Context) -> redpoll.Update:
    return redpoll.Update(model, samples=1)


def coordinator(clients: int, model: str, address: str) -> None:
    runner = redpoll.DaskRunner(address) if address else redpoll.LocalRunner(workers=2)
    time, _ = round_seconds(redpoll.Run(app, clients, model=model, runner=runner), 4)
    unit = 2**20 if sys.platform == "darwin" else 2**10
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit, time)


def compare(client: distributed.Client) -> None:
    heading("A client that returns the 650 parameters that it gets")
    model = {"weight": np.zeros((10, 64), np.float32), "bias": np.zeros(10, np.float32)}
    for name, runner, clients, deadline in [
        ("LocalRunner, 10,000 clients", redpoll.LocalRunner(workers=2), 10_000, None),
        ("DaskRunner, 10,000 clients", redpoll.DaskRunner(client), 10_000, None),
        ("LocalRunner, 100 clients", redpoll.LocalRunner(workers=2), 100, None),
        ("DaskRunner, 100 clients", redpoll.DaskRunner(client), 100, None),
        ("DaskRunner, 100 clients and a deadline", redpoll.DaskRunner(client), 100, 60),
    ]:
        run = redpoll.Run(app, clients, model=model, runner=runner, deadline=deadline)
        figure(name, round_seconds(run, 6)[0] / clients * 1e6, "µs")

    from workloads import resnet18_path

    heading("A client that returns the ResNet-18 that it gets")
    for clients in (8, 80):
        for name, address in [("LocalRunner", ""), ("DaskRunner", client.scheduler.address)]:
            command = [sys.executable, __file__, str(clients), resnet18_path(), address]
            peak, time = map(float, subprocess.check_output(command, timeout=900).split())
            figure(f"{name}, {clients} clients", time / clients * 1e3, "ms")
            figure("  the coordinator's peak RSS", peak, "MiB")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        coordinator(int(sys.argv[1]), *sys.argv[2:])
    else:
        loopback = {"host": "127.0.0.1", "processes": True, "dashboard_address": "127.0.0.1:0"}
        with distributed.Client(n_workers=2, threads_per_worker=1, **loopback) as client:
            compare(client)
