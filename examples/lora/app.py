"""Fine-tunes distilgpt2 with LoRA. Each device loads the base model; only the adapters travel.

pip install torch transformers peft accelerate
redpoll run examples/lora/app.py --clients 4 --rounds 5 --out runs/lora

The text is Python's language reference, of which each client has other topics. A worker can have
its own, with `--set text=FILE`. Afterwards, `peft.AutoPeftModelForCausalLM.from_pretrained` loads
runs/lora/export.
"""

from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import peft
import redpoll
import torch
import transformers

BASE, LENGTH = "distilbert/distilgpt2", 64


@dataclass
class Base:
    net: peft.PeftModel
    tokenizer: transformers.PreTrainedTokenizerBase

    def passages(self, text: str) -> torch.Tensor:
        tokens = torch.tensor(self.tokenizer(text, verbose=False).input_ids)
        return tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)


def reference(part: int, parts: int) -> str:
    return " ".join(" ".join(sorted(set(topics.values()))[part::parts]).split())


def make(ctx: redpoll.Context) -> transformers.Trainer:
    base, file, data = ctx.cache, ctx.config.get("text"), None
    if not ctx.is_coordinator:
        text = Path(file).read_text() if file else reference(ctx.index + 1, ctx.clients + 1)
        data = [{"input_ids": tokens, "labels": tokens} for tokens in base.passages(text)]
    if "epochs" not in ctx.config:
        ctx.config.setdefault("steps", 8)
    args = transformers.TrainingArguments(
        learning_rate=ctx.config.get("lr", 3e-3),
        per_device_train_batch_size=2,
        # The schedule spans all rounds: by default, five of eight steps.
        max_steps=ctx.config.get("total_steps", 40),
        warmup_steps=2,
    )
    collate = transformers.default_data_collator
    return transformers.Trainer(base.net, args, collate, data, processing_class=base.tokenizer)


app = redpoll.compat.transformers.app(make, version="2")


@app.setup
def setup(ctx: redpoll.Context) -> Base:
    transformers.logging.disable_progress_bar()
    net = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    net.loss_type = "ForCausalLM"
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    return Base(peft.get_peft_model(net, lora), tokenizer)


@app.test
@torch.no_grad()
def test(model: dict[str, torch.Tensor], ctx: redpoll.Context) -> dict[str, float]:
    """On topics that no client has."""
    net, passages = ctx.cache.net.eval(), ctx.cache.passages(reference(0, ctx.clients + 1))
    peft.set_peft_model_state_dict(net, model)
    sample = passages[:: len(passages) // 8][:8].to(net.device)
    return {"perplexity": net(input_ids=sample, labels=sample).loss.exp().item()}
