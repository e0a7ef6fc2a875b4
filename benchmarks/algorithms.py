"""What a round of your own costs beside the built-in one, SCAFFOLD's memory, and a large query."""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import redpoll
from measure import at_most, chosen, figure, finish, heading, launched, seconds


def echo(model: Any, ctx: redpoll.Context) -> redpoll.Update:
    return redpoll.Update(model, samples=1, extra=ctx.extra)


def fedavg(model: Any, server: redpoll.Server) -> Any:
    return server.train(model).aggregate()


def scaffold(model: Any, server: redpoll.Server) -> Any:
    c = server.state.get("c") or {k: np.zeros_like(x) for k, x in model.items() if x.ndim}
    replies = server.train(model, extra=c)
    for name, change in replies.sum().items():
        c[name] += change / len(server.clients)
    server.state["c"] = c
    return replies.aggregate()


def app_with(hook: Callable[..., Any] | None) -> redpoll.App:
    app = redpoll.App()
    app.train(echo)
    if hook:
        app.round(hook)
    return app


def hand_written(name: str, model: Any, clients: int, rounds: int) -> None:
    """The two runs take turns round by round, so that the machine's moods hit both alike."""
    heading(f"FedAvg with {name} and {clients} clients that return what they get")
    loops = [
        redpoll.Run(app_with(hook), clients, model=model).rounds(rounds + 2)
        for hook in (None, fedavg)
    ]
    times: list[list[float]] = [[], []]
    for number in range(rounds + 2):
        for which in (0, 1) if number % 2 else (1, 0):
            # Neither pays for writing the other's files.
            os.sync()
            times[which].append(seconds(loops[which].__next__))
    # The first rounds start the workers, and make their files.
    built_in, own = (each[2:] for each in times)
    figure("the built-in round", statistics.median(built_in) * 1e3, "ms")
    figure("the hand-written round", statistics.median(own) * 1e3, "ms")
    # In two rounds, each has gone first once.
    ratio = statistics.median(
        sum(own[n : n + 2]) / sum(built_in[n : n + 2]) for n in range(0, rounds, 2)
    )
    at_most(f"its extra cost, {name}, {clients} clients", (ratio - 1) * 100, "%", 5)


def coordinator(kind: str, clients: int, model: str) -> None:
    app = app_with(scaffold if kind == "hand-written" else None)
    strategy = "fedavg" if kind == "hand-written" else "scaffold"
    times = [r.seconds for r in redpoll.Run(app, clients, model=model, strategy=strategy).rounds(4)]
    unit = 2**20 if sys.platform == "darwin" else 2**10
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit, statistics.median(times[1:]))


def scaffold_memory(model: str) -> None:
    for kind in ("hand-written", "built-in"):
        heading(f"SCAFFOLD, {kind}, with ResNet-18 and clients that return what they get")
        peaks = []
        for clients in (8, 80):
            command = [sys.executable, __file__, "--coordinator", kind, str(clients), model]
            peak, took, _ = map(float, subprocess.check_output(launched(command)).split())
            figure(f"the coordinator's peak, {clients} clients", peak, "MiB", f"{took:.2f} s")
            peaks.append(peak)
        # A tenth is for the allocator, and for the few kilobytes that describe each reply.
        at_most(f"80 clients over 8, {kind}", peaks[1] / peaks[0], "x", 1.1)


def query() -> None:
    heading("A query of 10,000 simulated clients, with the start of their processes and the sum")
    app, edges = redpoll.App(), np.arange(121.0)
    app.query(lambda value, ctx: {"rows": ctx.index}, name="count")
    app.query(lambda value, ctx: redpoll.metrics.Histogram(edges[:50], edges), name="histogram")
    run = redpoll.Run(app, 10_000)
    for name in ("count", "histogram"):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            run.ask(name).sum()
            times.append(time.perf_counter() - start)
        at_most(f"a client, {name}", statistics.median(times) / 10_000 * 1e6, "µs", 200)


def main(only: list[str]) -> None:
    # Not at the top, where it would count towards the coordinator's peak.
    from workloads import resnet18_path

    if "round" in only:
        tiny = {"weight": np.zeros((10, 64), np.float32), "bias": np.zeros(10, np.float32)}
        hand_written("650 parameters", tiny, 100, 300)
        for clients, rounds in [(8, 60), (32, 20)]:
            hand_written("ResNet-18", resnet18_path(), clients, rounds)
    if "memory" in only:
        scaffold_memory(resnet18_path())
    if "query" in only:
        query()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--coordinator"]:
        coordinator(sys.argv[2], int(sys.argv[3]), sys.argv[4])
    else:
        main(chosen("round", "memory", "query"))
        finish()
