"""Writes a sample of an asynchronous run that compresses in both directions: in `tests`,
`python -m samples.lines samples/FOLDER`.
"""

import sys

import numpy as np
import redpoll

app = redpoll.App(version="sample")
app.init(lambda ctx: {"w": np.zeros(1024, np.float32)})
app.duration(lambda ctx: 1 + ctx.index)


@app.train
def train(model, ctx):
    ctx.state["calls"] = ctx.state.get("calls", 0) + 1
    change = np.arange(1024, dtype="f") * (ctx.seed % 100) % 17 + ctx.state["calls"]
    return {"w": model["w"] + change}, ctx.index + 1


def play(out, last):
    settings = {"compress": "int4", "compress_down": "topk:keep=0.1", "strategy": "diloco"}
    settings["asynchronous"] = redpoll.Asynchronous(every=2, concurrency=3)
    run = redpoll.Run(app, 4, out=out, runner=redpoll.LocalRunner(0), **settings)
    for _ in run.rounds(last):
        pass
    return run


if __name__ == "__main__":
    play(f"{sys.argv[1]}/run", 3)
    redpoll.save(play(None, 8).model, f"{sys.argv[1]}/round-8.safetensors")
