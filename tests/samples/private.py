"""A sample of all that privacy stores: in `tests`, `python -m samples.private samples/FOLDER`.

Both runs stop in round 3, after their sum and before their commit. The keys in it protect nothing.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from fleets import Fleet
from helpers import command, wait_until

APP = """
    import os, numpy as np, redpoll

    app = redpoll.App(version="sample")
    app.init(lambda ctx: {"w": np.zeros(2, np.float32)})

    @app.train
    def train(model, ctx):
        open("trained.log", "a").write(f"{ctx.round} ")
        ctx.state["sum"] = ctx.state.get("sum", 0) + ctx.index + 1
        return {"w": model["w"] + ctx.state["sum"]}, 1

    @app.round
    def play(model, server):
        mean = server.train(model).aggregate()
        if server.round == 3 and os.path.exists("stop"):
            redpoll.save(mean, os.path.join(open("stop").read(), "round-3.safetensors"))
            os._exit(9)
        return mean
"""
TERMS = {"private": ["--secure", "--privacy=noise=4,clip=1"], "secure": ["--secure=min=all"]}
DEMANDS = {"private": "--budget=epsilon=8", "secure": "--require-secure=min=all"}


def play(fleet, name, last, status=0):
    """Plays the run `name` on three workers, of which `c` has no flags in the private one."""
    run = fleet.run("--clients=a,b,c", f"--rounds={last}", *TERMS[name])
    for site in "abc":
        flags = [] if (name, site) == ("private", "c") else ["--peers=peers.txt", DEMANDS[name]]
        fleet.worker(site, f"--dir={site}", *flags, waits=False)
    run.ends(status)


def make(sample, name):
    with tempfile.TemporaryDirectory() as folder:
        with Fleet(folder, APP) as fleet:
            for site in "abc":
                printed = command("identity", f"--name={site}", f"--dir={site}", cwd=folder)
                with Path(folder, "peers.txt").open("a") as peers:
                    peers.writelines(x for x in printed.splitlines(True) if "ed25519:" in x)
            Path(folder, "stop").write_text(folder)
            play(fleet, name, 3, status=9)
        passing = ["*.log", "*.py", "*lock", "*scratch", "__pycache__", "stop", ".redpoll-*"]
        shutil.copytree(folder, sample / name, ignore=shutil.ignore_patterns(*passing))


def make_first_id(sample):
    """A run without terms that has waited in vain for its first worker."""
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, APP) as fleet:
        fleet.run("--clients=a", "--rounds=1")
        wait_until(Path(folder, "out/resume/first-id").exists)
        shutil.copy(Path(folder, "out/resume/first-id"), sample)


if __name__ == "__main__":
    for name in TERMS:
        make(Path(sys.argv[1]), name)
    make_first_id(Path(sys.argv[1]))
