"""Writes a sample of each stored format into a new folder: in `tests`,
`python -m samples.make samples/FOLDER`.

A sample is never written again. When a format's version goes up, a new folder joins the old ones.
"""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import redpoll
from samples import fleet, stores, study

VALUES = {"list": [None, True, False, -3, 2**70, 0.5, "é", b"\0"], 7: (np.float16(2),)}

app = redpoll.App(version="sample")


def model(x):
    return {
        "w": np.full((2, 2), x, np.float32),
        "h": np.full(2, x, ml_dtypes.bfloat16),
        "n": np.array(round(x)),
    }


@app.train
def train(current, ctx):
    assert repr(ctx.state.setdefault("values", VALUES)) == repr(VALUES)
    ctx.state["sum"] = ctx.state.get("sum", 0) + ctx.seed % 7 + ctx.config["step"]
    return model(ctx.state["sum"]), ctx.index + 1, {"sum": ctx.state["sum"]}


def play(out, last):
    settings = {"fraction": 0.75, "strategy": "fedadam", "keep_best": "train.sum:min", "seed": 5}
    runner = redpoll.LocalRunner(0)
    run = redpoll.Run(
        app, 4, model=model(0), config={"step": 1}, out=out, runner=runner, **settings
    )
    for r in run.rounds(last):
        run.config["step"] = r.number / 4
    return run


def aggregator():
    made = redpoll.Aggregator("fedyogi", model(0), buffers=["h"])
    made.contribute("a", model(1), 1)
    made.aggregate()
    made.contribute("b", model(3), 2, {"loss": 0.5})
    return made


def step(state, out):
    """One step of `redpoll aggregate`, from 0 towards 1."""
    redpoll.save(model(0), out / "from.npz")
    redpoll.save(model(1), out / "to.npz")
    command = [
        sys.executable,
        "-m",
        "redpoll",
        "aggregate",
        "to.npz",
        "--model=from.npz",
        "-o",
        "to.npz",
    ]
    subprocess.run(
        [*command, "--strategy=fedavgm", "--state", state.absolute()], cwd=out, check=True
    )
    stepped = redpoll.load(out / "to.npz")
    for name in ("from.npz", "to.npz"):
        (out / name).unlink()
    return stepped


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    play(folder / "run", 3)
    (folder / "snapshot").write_bytes(aggregator().snapshot())
    step(folder / "strategy-state", folder)
    stores.make(folder)
    fleet.make(folder)
    study.make(folder)
