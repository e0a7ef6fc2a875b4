"""Fine-tunes distilgpt2 with LoRA. Each device loads the base model; only the adapters travel.

pip install torch transformers peft
redpoll run examples/lora/app.py --clients 4 --rounds 5

The text is Python's language reference, of which each client has other topics. A worker can have
its own, with `--set text=FILE`.
"""

from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import peft
import redpoll
import torch
import transformers

BASE, LENGTH = "distilbert/distilgpt2", 64
Model = dict[str, torch.Tensor]

app = redpoll.App(version="1")


@dataclass
class Base:
    net: peft.PeftModel
    tokenizer: transformers.PreTrainedTokenizerBase

    def passages(self, text: str) -> torch.Tensor:
        tokens = torch.tensor(self.tokenizer(text, verbose=False).input_ids)
        return tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)

    def loss(self, passages: torch.Tensor) -> torch.Tensor:
        passages = passages.to(self.net.device)
        scores = self.net(passages).logits[:, :-1]
        return torch.nn.functional.cross_entropy(scores.flatten(0, 1), passages[:, 1:].flatten())


def reference(part: int, parts: int) -> str:
    return " ".join(" ".join(sorted(set(topics.values()))[part::parts]).split())


@app.setup
def setup(ctx: redpoll.Context) -> Base:
    transformers.logging.disable_progress_bar()
    net = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    return Base(peft.get_peft_model(net, lora).to(ctx.device), tokenizer)


@app.init
def init(ctx: redpoll.Context) -> Model:
    return peft.get_peft_model_state_dict(ctx.cache.net)


@app.train
def train(model: Model, ctx: redpoll.Context) -> redpoll.Update:
    base, file = ctx.cache, ctx.config.get("text")
    text = Path(file).read_text() if file else reference(ctx.index + 1, ctx.clients + 1)
    passages, losses = base.passages(text), []
    peft.set_peft_model_state_dict(base.net.train(), model)
    adapters = [weight for weight in base.net.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(adapters, lr=ctx.config.get("lr", 2e-3))
    for batch in torch.randperm(len(passages)).split(2)[: ctx.config.get("steps", 8)]:
        optimiser.zero_grad()
        loss = base.loss(passages[batch])
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    trained = peft.get_peft_model_state_dict(base.net)
    return redpoll.Update(trained, len(passages), {"loss": sum(losses) / len(losses)})


@app.test
@torch.no_grad()
def test(model: Model, ctx: redpoll.Context) -> dict[str, float]:
    """On topics that no client has."""
    peft.set_peft_model_state_dict(ctx.cache.net.eval(), model)
    passages = ctx.cache.passages(reference(0, ctx.clients + 1))
    return {"perplexity": ctx.cache.loss(passages[:: len(passages) // 8][:8]).exp().item()}
