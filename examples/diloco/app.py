"""DiLoCo (Douillard et al. 2023) trains a small language model from nothing, and talks rarely.

redpoll run examples/diloco/app.py --clients 4 --rounds 20 --strategy diloco --compress int4

Each client takes many steps of AdamW a round, and keeps its optimiser. The coordinator treats the
mean of their changes as a gradient. The text is Python's language reference, as bytes, and each
client has other topics.
"""

import math
from pydoc_data.topics import topics

import redpoll
import torch
from torch import nn

Model = dict[str, torch.Tensor]
WIDTH, LENGTH, BATCH = 64, 64, 16

app = redpoll.App(version="1")


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, passages: torch.Tensor) -> torch.Tensor:
        """The mean loss of guessing each byte from those before it."""
        x = self.tokens(passages[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).transpose(1, 2), passages[:, 1:])


def passages_of(part: int, ctx: redpoll.Context) -> torch.Tensor:
    """Every run of bytes in one part of the text. Part 0 is for the test."""
    text = " ".join(" ".join(sorted(set(topics.values()))[part :: ctx.clients + 1]).split())
    return torch.tensor(list(text.encode())).unfold(0, LENGTH + 1, 1)


def network(model: Model) -> Transformer:
    net = Transformer()
    net.load_state_dict(model)
    return net


@app.init
def init(ctx: redpoll.Context) -> Model:
    return Transformer().state_dict()


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    net, passages = network(model).to(ctx.device), passages_of(ctx.index + 1, ctx)
    optimiser = torch.optim.AdamW(net.parameters(), lr=ctx.config.get("lr", 2e-3))
    if ctx.state:
        optimiser.load_state_dict(ctx.state)
    batches = torch.randint(len(passages), (ctx.config.get("steps", 50), BATCH))
    for batch in batches:
        optimiser.zero_grad()
        loss = net(passages[batch].to(ctx.device))
        loss.backward()
        optimiser.step()
    ctx.state = optimiser.state_dict()
    return redpoll.Update(net.state_dict(), batches.numel(), {"loss": loss.item()})


@app.test
@torch.no_grad()
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    passages = passages_of(0, ctx)
    sample = passages[:: len(passages) // 256]
    return {"bits_per_byte": network(model)(sample).item() / math.log(2)}
