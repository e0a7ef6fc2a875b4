"""Rounds over the network beside Flower's, with clients that return what they get."""

import re
import socket
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import redpoll
from measure import at_least, at_most, figure, finish, heading, launched
from workloads import resnet18

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from fleets import Fleet
from helpers import REDPOLL, history, rust_example, started

APP = """
    import redpoll
    app = redpoll.App()
    app.train(lambda model, ctx: (model, 100))
"""


def ours(model: Path, clients: int, rounds: int, rust: str = "") -> tuple[float, float]:
    """The seconds from commit to commit, after the second, and the coordinator's peak in MiB."""
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, APP) as fleet:
        flags = [f"--clients={clients}", f"--rounds={rounds}", f"--model={model}"]
        run = fleet.run(*flags, program=launched(REDPOLL))
        if rust:
            for number in range(4):
                fleet.start(fleet.join, f"p{number}-", clients // 4, program=[rust])
        else:
            for number in range(clients):
                fleet.worker(number, "--once", waits=False)
        peak = float(run.ends(0, 900).split()[-1])
        lines = history(Path(folder, "out"))
    assert all(line["samples"] == 100 * clients for line in lines)
    return statistics.median(b["time"] - a["time"] for a, b in pairwise(lines[1:])), peak


def flowers(model: Path, clients: int, rounds: int) -> tuple[float, float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    program = [sys.executable, Path(__file__).with_name("flower_rounds.py"), address]
    with tempfile.TemporaryDirectory() as folder, Fleet(folder) as fleet:
        server = [*launched(program), model, str(clients), str(rounds)]
        with started(server, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as run:
            for _ in range(clients):
                fleet.start(program=program)
            seconds, peak = map(float, re.findall(r"[\d.]+", run.communicate(timeout=900)[0]))
    return seconds, peak


def main(folder: Path, only: list[str]) -> None:
    def saved(model: object) -> Path:
        redpoll.save(model, folder / "model.safetensors")
        return folder / "model.safetensors"

    if "resnet" in only:
        heading("ResNet-18 under --listen")
        model = saved(resnet18())
        (theirs, their_peak), (own, peak) = flowers(model, 8, 5), ours(model, 8, 9)
        figure("Flower, 8 clients", theirs, "s", f"peak {their_peak:,.0f} MiB")
        figure("Redpoll, 8 clients", own, "s")
        at_least("over Flower", theirs / own, "x", 6)
        at_most("the coordinator's peak, 8 clients", peak, "MiB", 340)
        own, peak = ours(model, 32, 5)
        figure("Redpoll, 32 clients", own, "s")
        at_most("the coordinator's peak, 32 clients", peak, "MiB", 340)
    if "tiny" in only:
        heading("1,000 parameters and 32 clients")
        model = saved({"w": np.zeros(1000, np.float32)})
        (theirs, _), (own, _) = flowers(model, 32, 50), ours(model, 32, 200)
        figure("Flower", theirs * 1e3, "ms")
        figure("Redpoll", own * 1e3, "ms")
        at_least("over Flower", theirs / own, "x", 4)
    if "many" in only:
        heading("1 MB and 1,000 workers in Rust")
        model = saved({"w": np.ones(250_000, np.float32)})
        own, peak = ours(model, 1000, 7, rust_example("worker", "--release"))
        at_most("a round", own, "s", 3)
        figure("the coordinator's peak", peak, "MiB")
    if "large" in only:
        heading("2.5 GB and one client")
        own, peak = ours(saved({"w": np.ones(625_000_000, np.float32)}), 1, 3)
        figure("a round", own, "s")
        figure("the coordinator's peak", peak, "MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:] or ["resnet", "tiny", "many", "large"])
    finish()
