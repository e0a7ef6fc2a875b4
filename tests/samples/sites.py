"""A sample of all that a study with shipped code stores.

To make one: in `tests`, `python -m samples.sites samples/FOLDER`. Its keys protect nothing.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from fleets import Fleet
from helpers import command, wait_until

APP = """
    import numpy as np, redpoll

    app = redpoll.App(name="sample")
    app.init(lambda ctx: {"w": np.zeros(2, np.float32)})
    app.test(lambda model, ctx: {"w": model["w"][0]})

    @app.train
    def train(model, ctx):
        ctx.state["sum"] = ctx.state.get("sum", 0) + ctx.round
        return {"w": model["w"] + ctx.state["sum"]}, 1
"""
RUN = ["--ship", "--clients=a,b", "--keep-every=2", "--keep-best=test.w:max", "--evaluate-first"]


def start(fleet, *flags, out="out"):
    """Starts the run, the worker `a`, which approves by hand, and `b`, which trusts a signature."""
    run = fleet.start("run", "app.py", *RUN, "--store=store", f"--out={out}", *flags)
    for name, own in [("a", "--max-rounds=4"), ("b", "--approve-from=lead.txt")]:
        files = [f"--dir={name}", f"--apps={name}-apps", f"--audit={name}.jsonl"]
        files.append(f"--save-model={name}.safetensors")
        fleet.start("worker", "--store=store", f"--name={name}", own, *files)
    return run


def make(sample):
    with tempfile.TemporaryDirectory() as folder:
        with Fleet(folder, APP) as fleet:
            line = command("identity", "--name=lead", "--dir=lead", cwd=folder).splitlines()[-1]
            Path(folder, "lead.txt").write_text(line + "\n")
            run = start(fleet, "--rounds=3", "--identity=lead")
            digest = run.says(r"shipping app (\w+)")[1]
            wait_until(Path(folder, "a-apps", digest).exists)
            command("apps", "approve", "a-apps", digest, cwd=folder)
            run.ends(0)
        passing = ["*.log", "*scratch", "__pycache__", "store", "lead", ".redpoll-*"]
        shutil.copytree(folder, sample, ignore=shutil.ignore_patterns(*passing))
        (sample / "app.py").unlink()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
