"""A sample of what is stored of nested models, state dicts, rare dtypes and exports.

To make one: in `tests`, `python -m samples.forms samples/FOLDER`.
"""

import collections
import sys
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import redpoll
import torch

Layer = collections.namedtuple("Layer", "kernel turn")
FILES = ["nested.safetensors", "nested.npz", "nested.pt"]


def nested(make=np.asarray):
    return {"layers": [Layer(make(np.float32([1, 2])), make(np.complex64([1j]))), None], 3: "relu"}


def value():
    return nested(jnp.asarray), np.array([0.5], ml_dtypes.float8_e4m3fn)


def state_dict():
    net = torch.nn.Sequential(torch.nn.Embedding(2, 2), torch.nn.Linear(2, 2, bias=False))
    net[1].weight = net[0].weight = torch.nn.Parameter(torch.zeros(2, 2))
    net.register_buffer("neighbours", torch.eye(2).to_sparse())
    return net.state_dict()


app = redpoll.App(version="sample")
app.export(lambda model, folder, ctx: (folder / "round").write_text(str(ctx.round)))


@app.init
def init(ctx):
    # An `init` that uses its server runs only once, so only the checkpoint has the form.
    assert ctx.server.round == 0
    return state_dict()


@app.train
def train(model, ctx):
    layer, own = ctx.state.setdefault("kept", (Layer(1, 2), state_dict()))
    for state in model, own:
        assert state._metadata == state_dict()._metadata and state["neighbours"].is_sparse
    model["0.weight"] = model["1.weight"] = model["0.weight"] + layer.turn
    return model, 1


def play(out, last):
    run = redpoll.Run(app, 1, out=out, runner=redpoll.LocalRunner(0))
    list(run.rounds(last))
    return run


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    for name in FILES:
        redpoll.save(nested(), folder / name)
    with redpoll.Mapper("forms", folder / "store") as mapper:
        mapper.map(value(), "a")
    play(folder / "run", 2)
