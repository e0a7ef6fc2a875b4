"""A Trainer tunes a tiny language model with LoRA, on clients that each count in their own way.

redpoll run app.py --clients 10 --rounds 20
"""

import numpy as np
import peft
import redpoll
import torch
import transformers

TOKENS, LENGTH = 16, 12


def load(client: str, count: int) -> list[dict[str, torch.Tensor]]:
    """A client's texts, as tokens. Put your own data here."""
    rng = np.random.default_rng([count, *client.encode()])
    strides = rng.choice([1, 2], (count, 1), p=rng.dirichlet([1, 1]))
    texts = (rng.integers(TOKENS, size=(count, 1)) + strides * np.arange(LENGTH)) % TOKENS
    return [{"input_ids": text, "labels": text} for text in torch.tensor(texts)]


def make(ctx: redpoll.Context) -> transformers.Trainer:
    args = transformers.TrainingArguments(
        learning_rate=ctx.config.get("lr", 0.01),
        per_device_train_batch_size=16,
        lr_scheduler_type="constant",  # for one that decays, give max_steps for all rounds together
    )
    if ctx.is_coordinator:  # it makes the first adapter and the export, and has no data
        return transformers.Trainer(ctx.cache, args)
    train, held_out = load(ctx.client, 64), load(ctx.client, 16)
    return transformers.Trainer(ctx.cache, args, train_dataset=train, eval_dataset=held_out)


# A round is one epoch, or --config steps=N. Only the adapter travels. It is exported at the end.
# This base has no name, so it is exported too. To load the two from `export`:
#   peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(export / "base"), export)
app = redpoll.compat.transformers.app(make, version="1")


@app.setup  # once in each process: the result is ctx.cache
def setup(ctx: redpoll.Context) -> peft.PeftModel:
    # Put your own model here, such as transformers.AutoModelForCausalLM.from_pretrained(NAME).
    config = transformers.LlamaConfig(
        vocab_size=TOKENS,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05)
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)


if __name__ == "__main__":
    for r in redpoll.Run(app, clients=10).rounds(20):
        print(r.number, r.metrics)
