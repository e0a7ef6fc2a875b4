"""SCAFFOLD's coordinator, written out. It gives the same bits as `--strategy scaffold`.

redpoll run examples/fashion/scaffold_round.py --clients 20 --rounds 30 \\
    --config steps=20 --max-samples 1
"""

import redpoll
import torch
from scaffold import train
from uneven import Model, new_app

app = new_app()
app.train(train)


@app.round
def scaffold(model: Model, server: redpoll.Server) -> Model:
    control = server.state.get("control") or {k: torch.zeros_like(x) for k, x in model.items()}
    replies = server.train(model, extra=control)
    change = replies.sum()
    server.state["control"] = {k: control[k] + change[k] / len(server.clients) for k in control}
    return replies.aggregate()
