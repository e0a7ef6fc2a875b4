"""The client's half of SCAFFOLD (Karimireddy et al. 2020, option II), which corrects its drift.

redpoll run examples/fashion/scaffold.py --clients 20 --rounds 30 --strategy scaffold \\
    --config steps=20 --max-samples 1

A control estimates a gradient: the one in `ctx.state` this client's, and `ctx.extra` the mean of
all clients'. Each step swaps the first for the second. As in the paper, all clients take the same
number of steps and have the same weight: with very unequal steps, SCAFFOLD is unstable.
"""

import redpoll
from uneven import LR, Model, fit, new_app

app = new_app()


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    control, own = ctx.extra, ctx.state or dict.fromkeys(model, 0)
    trained, samples, steps = fit(model, ctx, {k: control[k] - own[k] for k in model})
    length = steps * ctx.config.get("lr", LR)
    change = {k: (model[k] - trained[k]) / length - control[k] for k in model}
    ctx.state = {k: own[k] + change[k] for k in model}
    return redpoll.Update(trained, samples, extra=change)
