"""FedBN (Li et al. 2021): each client keeps its batch-norm layers to itself, in `ctx.state`.

redpoll run examples/fashion/fedbn.py --clients 4 --rounds 5

Each client has a camera of its own, which is darker or brighter than the others'. With
`--config local=false` the layers are averaged too, for comparison.
"""

import fashion_mnist
import redpoll
import torch
from app import Model, accuracy, fit, network

Samples = tuple[torch.Tensor, torch.Tensor]
NORMS = ("1.", "4.")

app = redpoll.App(version="1")


@app.setup
def setup(ctx: redpoll.Context) -> Samples:
    images, labels = (x[: ctx.config.get("images", 20_000)] for x in fashion_mnist.load("train"))
    return torch.tensor(images).reshape(-1, 1, 28, 28), torch.tensor(labels).long()


def own_data(ctx: redpoll.Context) -> tuple[Samples, Samples]:
    """The client's samples for training, and a fifth that it holds out."""
    images, labels = (x[ctx.index :: ctx.clients] for x in ctx.cache)
    gain = 8 ** (ctx.index / max(ctx.clients - 1, 1)) / 4
    images, held = images / 255 * gain + ctx.index % 2, len(labels) // 5
    return (images[held:], labels[held:]), (images[:held], labels[:held])


def shared(weights: Model, ctx: redpoll.Context) -> Model:
    is_local = ctx.config.get("local", True)
    return {k: v for k, v in weights.items() if not (is_local and k.startswith(NORMS))}


def own_network(model: Model, ctx: redpoll.Context) -> torch.nn.Module:
    return network(network().state_dict() | ctx.state | model)


@app.init
def init(ctx: redpoll.Context) -> Model:
    return shared(network().state_dict(), ctx)


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    net, (images, labels) = own_network(model, ctx).to(ctx.device), own_data(ctx)[0]
    loss, weights = fit(net, images, labels, ctx), net.cpu().state_dict()
    ctx.state = {name: tensor for name, tensor in weights.items() if name not in model}
    return redpoll.Update(shared(weights, ctx), samples=len(labels), metrics={"loss": loss})


@app.evaluate
def evaluate(model: Model, ctx: redpoll.Context) -> redpoll.Score:
    images, labels = own_data(ctx)[1]
    score = accuracy(own_network(model, ctx), images, labels)
    return redpoll.Score(samples=len(labels), metrics={"accuracy": score})
