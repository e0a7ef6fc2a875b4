"""Kills a run's processes, and cuts and stalls their lines, at moments that a seed picks.

With full quorum and each process restarted, the run must end on the bits of an undisturbed one.
Seeds take turns at a standing manager, a run that listens, and a site within a run. From 100 on
they play SCAFFOLD, and half of the blows fall between the two calls of one round. From 200 on they
compress in both directions, and each line is also cut every few seconds.
"""

import argparse
import contextlib
import random
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from fleets import Fleet, Relay
from helpers import command, history, wait_until

APP = """
    import time
    import numpy as np, redpoll

    app = redpoll.App()
    app.init(lambda ctx: {"w": np.zeros(300_000, np.float32), "steps": np.array(0)})

    @app.train
    def train(model, ctx):
        drift = ctx.state["drift"] = ctx.state.get("drift", 0) * 0.9 + np.random.randn(300_000)
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        time.sleep(ctx.seed % 50 / 1000)
        trained = {"w": model["w"] + drift.astype("f"), "steps": model["steps"] + 1}
        return redpoll.Update(trained, 1 + ctx.seed % 9, {"calls": ctx.state["calls"]})

    @app.evaluate
    def evaluate(model, ctx):
        return redpoll.Score(1, {"drift": np.sum(ctx.state.get("drift", 0))})
"""
SCAFFOLD = Path(__file__).with_name("samples").joinpath("scaffold.py").read_text()
FIRST_SCAFFOLD_SEED, FIRST_COMPRESSED_SEED = 100, 200
COMPRESSIONS = [("int4", "int8"), ("topk:keep=0.05", "int4"), ("int8", "topk:keep=0.05")]
WAYS = ["manager", "listen", "site"]


def method_of(seed):
    """The app, and the flags that decide its bits."""
    if seed >= FIRST_COMPRESSED_SEED:
        up, down = COMPRESSIONS[seed % len(COMPRESSIONS)]
        return APP, ["--strategy=fedadam", f"--compress={up}", f"--compress-down={down}"]
    # A strategy that keeps state can't aggregate twice in a round.
    is_scaffold = seed >= FIRST_SCAFFOLD_SEED
    return (SCAFFOLD, ["--strategy=fedavg"]) if is_scaffold else (APP, ["--strategy=fedadam"])


def start(fleet, way, method, out, rounds):
    """The run, all processes by their roles, and the lines between them."""
    flags, roles, lines = [*method, f"--rounds={rounds}"], {}, []

    def line():
        lines.append(fleet.enter_context(Relay(fleet.port)))
        return f"--via={lines[-1].address}"

    if way == "manager":
        roles["manager"] = [fleet.start_manager().manager]
        flags += ["--clients=4", "--fraction=0.75", f"--out={out}", "--manager", fleet.admin]
        run = fleet.start("run", "app.py", *flags, line())
    elif way == "listen":
        run = fleet.run(*flags, "--clients=4", "--fraction=0.75", out=out)
    else:
        run = fleet.run(*flags, "--clients=1", out=out)
        flags = ["--clients=4", "--fraction=0.75", "--join", fleet.join, "--name=site", line()]
        flags += [flag for flag in method if flag.startswith("--compress=")]
        roles["site"] = [fleet.run(*flags, out=f"{out}-site")]
    roles["worker"] = [fleet.worker(name, line(), waits=False) for name in "0123"]
    return run, {"coordinator": [run], **roles}, lines


def disturb(fleet, way, seed, kills):
    (app, method), chance = method_of(seed), random.Random(seed)
    run, roles, lines = start(fleet, way, method, "out", 10**6)
    for line in lines if seed >= FIRST_COMPRESSED_SEED else []:
        line.rate = 4e6
        line.cut_every(chance.uniform(1, 3))
    deeds, killed = Counter(), 0

    def rounds():
        path = Path("out/rounds.jsonl")
        return path.read_text().count("\n") if path.exists() else 0

    while killed < kills:
        # Half of the blows fall while it recovers from the last, and half while it plays.
        if chance.random() < 0.5:
            wait_until(lambda before=rounds(): rounds() > before, 120)  # noqa: B008
        time.sleep(chance.uniform(0, 0.6))
        if app is SCAFFOLD and deeds.total() % 2 == 0:
            Path("between-calls").unlink(missing_ok=True), Path("hold").touch()
            wait_until(Path("between-calls").exists, 120)
        for process in (process for role in roles.values() for process in role):
            assert process.popen.poll() is None, process.log
        deed, line = chance.choice([*roles, *roles, "cut", "stall"]), chance.choice(lines)
        if Path("hold").exists():
            # Each role is killed there in turn.
            deed = list(roles)[deeds.total() // 2 % len(roles)]
        deeds[deed + " between calls" * Path("hold").exists()] += 1
        if deed == "cut":
            line.cut()
        elif deed == "stall":
            line.flowing.clear()
            # The longest is past the time after which a silent end counts as gone.
            seconds = chance.choices([0.5, 3, 23], [6, 3, 1])[0]
            timer = threading.Timer(seconds, line.flowing.set)
            fleet.callback(timer.cancel), timer.start()
        else:
            victim, killed = chance.choice(roles[deed]).kill(), killed + 1
            time.sleep(chance.uniform(0, 0.3))
            victim.start()
        Path("hold").unlink(missing_ok=True)
    last = rounds() + 5
    wait_until(lambda: rounds() >= last, 120)
    last = run.kill() and rounds() + 3
    run.arguments = [word.replace(str(10**6), str(last)) for word in run.arguments]
    run.start().ends(0, 120)
    return deeds, last


def play(seed, kills):
    way, (app, method) = WAYS[seed % len(WAYS)], method_of(seed)
    with Fleet(app=app) as fleet:
        deeds, last = disturb(fleet, way, seed, kills)
    if way == "site":
        with Fleet(app=app) as fleet:
            start(fleet, way, method, "calm", last)[0].ends(0, 600)
    else:
        flags = ["--clients=4", "--fraction=0.75", *method, f"--rounds={last}"]
        command("run", "app.py", "--out=calm", *flags, timeout=600)
    state = f"resume/server-{last}" if app is SCAFFOLD else f"resume/strategy-{last}"
    for name in ("model.safetensors", state):
        assert Path("out", name).read_bytes() == Path("calm", name).read_bytes(), name
    for ours, calm in zip(history("out"), history("calm"), strict=True):
        # An evaluation waits for nobody, so it may lack a client.
        assert ours["clients"] == calm["clients"] and ours["samples"] == calm["samples"]
        assert ours["metrics"]["train.calls"] == calm["metrics"]["train.calls"]
    blows = ", ".join(f"{deed} {count}" for deed, count in deeds.items())
    print(f"seed {seed} ({way}): the same bits after {last} rounds; blows: {blows}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in all")
    seeds = [0, 1, 2, 3, 100, 101, 102, 200, 201, 202]
    parser.add_argument("--seed", type=int, nargs="+", default=seeds)
    given = parser.parse_args()
    for seed in given.seed:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            play(seed, -(-given.kills // len(given.seed)))
