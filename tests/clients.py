"""An app whose calls a test can watch, hold and change, for runs on real workers."""

from pathlib import Path

from helpers import command, wait_until, write

APP = """
    import os, time
    from pathlib import Path
    import numpy as np, redpoll

    app = redpoll.App(version=os.environ.get("VERSION", "1"))
    app.setup(lambda ctx: exec(ctx.config.get("in_setup", "")))
    app.init(lambda ctx: {"w": np.zeros(ctx.config.get("size", 3), np.float32)})
    app.function(lambda x: x, name="echo")

    @app.train
    def train(model, ctx):
        Path(f"{ctx.client}-{ctx.round}.began").write_text(str(os.getpid()))
        exec(ctx.config.get("in_train", ""))
        while Path(f"{ctx.client}-{ctx.round}.hold").exists():
            time.sleep(0.01)
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        model["w"] += np.random.rand(*model["w"].shape) + ctx.state["calls"]
        metrics = {"round": ctx.round, "calls": ctx.state["calls"], "x": ctx.config.get("x", 0)}
        return redpoll.Update(model, ctx.config.get("samples", ctx.index + 1), metrics)

    @app.evaluate
    def evaluate(model, ctx):
        return redpoll.Score(1, {"w": model["w"][0]})
"""


def held(call):
    """Makes a call wait until the file is removed."""
    return Path(write(f"{call}.hold", ""))


def began(call):
    path = Path(f"{call}.began")
    wait_until(lambda: path.exists() and path.read_text())
    return int(path.read_text())


def is_as_simulated(*flags, out="out", app="app.py"):
    command("run", app, f"--out=simulated/{out}", *flags)
    ours, local = (Path(x, "model.safetensors").read_bytes() for x in (out, f"simulated/{out}"))
    return ours == local
