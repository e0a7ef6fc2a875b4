"""The app of test_recorded_runs.py, which gives the same bits on any machine.

It uses only element-wise IEEE arithmetic, and integers from NumPy's global generator, whose
stream is frozen. A change to this file changes the hashes.
"""

import ml_dtypes
import numpy as np
import redpoll

app = redpoll.App()

# Odd lengths leave a tail after each vector and block. Sums of float64 show the order of terms.
SMALL = {
    "conv.weight": ((3, 5, 7), np.float32),
    "conv.bias": ((1031,), np.float64),
    "half": ((67,), np.float16),
    "brain": ((3, 43), ml_dtypes.bfloat16),
    "scale": ((), np.float32),
    "empty": ((2, 0), np.float32),
    "norm.running_mean": ((13,), np.float32),
    "norm.num_batches_tracked": ((), np.int64),
    "counts": ((9,), np.int32),
    "levels": ((5,), np.uint8),
    "own.buffer": ((11,), np.float64),
}
LARGE = SMALL | {
    "wide": ((1009, 1013), np.float32),
    "wide.double": ((70_001,), np.float64),
    "wide.brain": ((150_001,), ml_dtypes.bfloat16),
}


def layout(ctx):
    return LARGE if ctx.config.get("large") else SMALL


def draw(shape, dtype):
    if np.issubdtype(dtype, np.integer):
        return np.asarray(np.random.randint(0, 20, shape, np.int32), dtype)
    numbers = np.asarray(np.random.randint(-(2**30), 2**30, shape, np.int32) / 3e9)
    return numbers if dtype is np.float64 else numbers.astype(np.float32).astype(dtype)


def draw_model(ctx):
    model = {name: draw(*spec) for name, spec in layout(ctx).items()}
    if not ctx.config.get("torch"):
        return model
    import torch

    return {
        name: torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        if x.dtype == ml_dtypes.bfloat16
        else torch.from_numpy(x)
        for name, x in model.items()
    }


def is_listed(ctx, key):
    return [ctx.round, ctx.client] in ctx.config.get(key, [])


app.init(draw_model)


@app.train
def train(model, ctx):
    ctx.state["calls"] = ctx.state.get("calls", 0) + 1
    ctx.state["drift"] = ctx.state.get("drift", 0) / 3 + draw(*SMALL["conv.bias"])
    if is_listed(ctx, "raises"):
        raise ValueError("no data")
    if is_listed(ctx, "sits_out"):
        return None
    for name, step in draw_model(ctx).items():
        model[name] += step
    bias = np.asarray(model["conv.bias"])
    bias += ctx.state["drift"]
    if is_listed(ctx, "is_refused"):
        bias[-1] = np.nan
    metrics = {"calls": ctx.state["calls"], "bias": float(bias[0]), "seed": ctx.seed}
    return redpoll.Update(model, 1 + 7 * ctx.index + ctx.seed % 101, metrics)


@app.evaluate
def evaluate(model, ctx):
    error = float(model["conv.bias"][ctx.index]) - float(draw((), np.float64))
    metrics = {"error": error * error, "calls": ctx.state.get("calls", 0)}
    return redpoll.Score(3 + ctx.index, metrics)


@app.test
def test(model, ctx):
    return {"bias": float(model["conv.bias"][-1])}
