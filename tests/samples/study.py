"""A sample of a run on real workers, one of them a site, with optimiser and client state.

The keys and the tokens in it are of no manager but this one.
"""

import shutil
import tempfile
from pathlib import Path

from fleets import Fleet
from helpers import REDPOLL, command

APP = """
    import numpy as np, redpoll

    app = redpoll.App(version="sample")
    app.init(lambda ctx: {"w": np.zeros(2, np.float32)})

    @app.train
    def train(model, ctx):
        ctx.state["sum"] = ctx.state.get("sum", 0) + ctx.seed % 7
        return {"w": model["w"] + ctx.state["sum"]}, ctx.index + 1, {"sum": ctx.state["sum"]}
"""
FLAGS = ["--clients=a,site", "--strategy=fedadam", "--keep-best=train.sum:min"]


def play(fleet, last, coordinator=REDPOLL, workers=REDPOLL):
    """Plays up to round `last` with the given commands, and gives the model's file."""
    run = fleet.run(*FLAGS, f"--rounds={last}", program=coordinator)
    site = ["--join", fleet.join, "--name=site", "--clients=b,c", "--out=site"]
    others = [
        fleet.worker("a", "--dir=a", "--once", "--save-model=a.safetensors", program=workers),
        fleet.start("run", "app.py", *site, program=workers),
    ]
    for process in [run, *others]:
        process.ends(0)
    model = (fleet.folder / "out/model.safetensors").read_bytes()
    assert (fleet.folder / "a.safetensors").read_bytes() == model
    return model


def make(sample):
    """It stops after round 3, and has the model that the same release made of round 6."""
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, APP) as fleet:
        play(fleet, 3)
        if "backup" in command("--help"):
            command("backup", "out", "backup", cwd=folder)
        passing = shutil.ignore_patterns("*.log", "*.py", "*lock", "*scratch", "__pycache__")
        shutil.copytree(folder, sample / "study", ignore=passing)
        Path(sample, "study/round-6.safetensors").write_bytes(play(fleet, 6))
