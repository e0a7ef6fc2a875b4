"""FedNova (Wang et al. 2020): a client that takes more steps doesn't pull the model further.

redpoll run examples/fashion/fednova.py --clients 20 --rounds 30 --strategy fednova

A client only has to report the metric `steps`. Without `--strategy`, this is FedAvg.
"""

import redpoll
from uneven import Model, fit, new_app

app = new_app()


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    trained, samples, steps = fit(model, ctx)
    return redpoll.Update(trained, samples, metrics={"steps": steps})
