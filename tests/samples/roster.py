"""A run that has a client table. To write it: `python -m samples.roster samples/table-v1`."""

import sys

import numpy as np
import redpoll

NAMES = [f"phone-{number}" for number in range(1000)]

app = redpoll.App(version="sample")


@app.train
def train(model, ctx):
    ctx.state["calls"] = ctx.state.get("calls", 0) + 1
    return {"w": model["w"] + ctx.state["calls"] + ctx.index / 1000}, 1


def play(out, last, clients=NAMES, fraction=0.003, **settings):
    model, runner = {"w": np.zeros(1)}, redpoll.LocalRunner(0)
    run = redpoll.Run(
        app, clients, model=model, fraction=fraction, out=out, runner=runner, **settings
    )
    list(run.rounds(last))
    return run


if __name__ == "__main__":
    play(sys.argv[1], 2)
