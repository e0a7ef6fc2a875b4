"""Rounds over the network beside Flower's and FLARE's, with clients that return what they get.

FLARE runs under this Python, or under the one that `FLARE_PYTHON` names.
"""

import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import redpoll
from measure import at_least, at_most, chosen, figure, finish, heading, launched, unmeasured
from workloads import resnet18

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from fleets import Fleet
from helpers import REDPOLL, history, rust_example, started

APP = """
    import redpoll
    app = redpoll.App()
    app.train(lambda model, ctx: (model, 100))
"""
# A network with only loopback. The namespace of processes ends all of them with the command.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"', "sh"]


def ours(
    model: Path, clients: int, rounds: int, rust: str = "", terms: Sequence[str] = ()
) -> tuple[float, float]:
    """The seconds from commit to commit, after the second, and the coordinator's peak in MiB."""
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, APP) as fleet:
        flags = [f"--clients={clients}", f"--rounds={rounds}", f"--model={model}", *terms]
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


def can_isolate() -> bool:
    return sys.platform == "linux" and subprocess.call([*ISOLATED, "true"], timeout=60) == 0


def flares(clients: int, rounds: int) -> float:
    python = os.environ.get("FLARE_PYTHON", sys.executable)
    program = [*ISOLATED, python, Path(__file__).absolute().with_name("flare_rounds.py")]
    with tempfile.TemporaryDirectory() as folder, Fleet(folder) as fleet:
        run = fleet.start(clients, rounds, program=program, env={**os.environ, "TMPDIR": folder})
        return float(re.findall(r"a round takes (\S+) s", run.ends(0, 900))[-1])


def main(folder: Path, only: list[str]) -> None:
    def saved(model: object) -> Path:
        redpoll.save(model, folder / "model.safetensors")
        return folder / "model.safetensors"

    if "resnet" in only:
        heading("ResNet-18 under --listen")
        model = saved(resnet18())
        theirs, their_peak = flowers(model, 8, 5)
        figure("Flower, 8 clients", theirs, "s", f"peak {their_peak:,.0f} MiB")
        own, peak = ours(model, 8, 9)
        figure("Redpoll, 8 clients", own, "s")
        at_least("over Flower", theirs / own, "x", 7)
        at_most("the coordinator's peak, 8 clients", peak, "MiB", 340)
        if can_isolate():
            theirs = flares(8, 6)
            figure("FLARE, 8 clients", theirs, "s")
            at_least("over FLARE", theirs / own, "x", 5)
        else:
            unmeasured("over FLARE", "it needs Linux's namespaces, `unshare` and `ip`")
    if "resnet32" in only:
        heading("ResNet-18 under --listen, with 32 clients")
        own, peak = ours(saved(resnet18()), 32, 5)
        figure("a round", own, "s")
        at_most("the coordinator's peak, 32 clients", peak, "MiB", 340)
    if "tiny" in only:
        heading("1,000 parameters and 32 clients")
        model = saved({"w": np.zeros(1000, np.float32)})
        ratios = []
        for number in (1, 2, 3):
            theirs, _ = flowers(model, 32, 50)
            figure(f"Flower, run {number}", theirs * 1e3, "ms")
            own, _ = ours(model, 32, 200)
            figure(f"Redpoll, run {number}", own * 1e3, "ms", f"{theirs / own:.1f}x")
            ratios.append(theirs / own)
        at_least("over Flower, in the worst run", min(ratios), "x", 4)
    if "many" in only:
        heading("1 MB and 1,000 workers in Rust")
        model = saved({"w": np.ones(250_000, np.float32)})
        own, peak = ours(model, 1000, 7, rust_example("worker", "--release"))
        at_most("a round", own, "s", 3)
        at_most("the coordinator's peak, 1,000 workers", peak, "MiB", 300)
    if "large" in only:
        heading("2.5 GB and one client")
        own, peak = ours(saved({"w": np.ones(625_000_000, np.float32)}), 1, 3)
        figure("a round", own, "s")
        figure("the coordinator's peak", peak, "MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), chosen("resnet", "resnet32", "tiny", "many", "large"))
    finish()
