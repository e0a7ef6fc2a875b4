"""A round of 20 steps through each adapter, beside the framework alone taking the same steps.

Both sides make the network, the data and the trainer, and use one thread of this process. The
round also has the run's own work: reading the client's state, aggregating and committing.
"""

import gc
import logging
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import lightning
import peft
import redpoll
import torch
import transformers
from measure import at_most, chosen, figure, finish, heading, medians
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS, RUNS = 20, 9


def trainer_with_lora(folder: str, max_steps: int) -> transformers.Trainer:
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    net = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (1000, 64))]
    args = transformers.TrainingArguments(
        folder,
        max_steps=max_steps,
        per_device_train_batch_size=4,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(net, args, train_dataset=texts)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class Convolutions(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        blocks = [
            nn.Sequential(nn.Conv2d(a, b, 3), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
            for a, b in [(1, 32), (32, 64)]
        ]
        self.net = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1600, 128), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def lightning_parts(max_steps: int) -> tuple[lightning.Trainer, Convolutions, DataLoader]:
    trainer = lightning.Trainer(
        max_steps=max_steps,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    images = TensorDataset(torch.rand(2048, 1, 28, 28), torch.randint(10, (2048,)))
    return trainer, Convolutions(), DataLoader(images, 32, shuffle=True)


def lightning_alone() -> None:
    trainer, module, loader = lightning_parts(STEPS)
    trainer.fit(module, loader)


def trainer_alone(folder: str) -> None:
    trainer = trainer_with_lora(folder, STEPS)
    # This collects garbage, which the adapter does less often. That saving would hide its cost.
    trainer.accelerator.free_memory = lambda: None
    trainer.train()


def compare(name: str, alone: Callable[[], Any], app: redpoll.App) -> None:
    runner = redpoll.LocalRunner(workers=0)
    rounds = redpoll.Run(app, clients=1, config={"steps": STEPS}, runner=runner).rounds(RUNS + 1)
    # The first of each imports modules, and only later rounds have a state to load.
    alone()
    next(rounds)
    gc.collect()
    times = medians({"alone": alone, "round": lambda: next(rounds)}, RUNS)
    figure(f"{name} alone", times["alone"] * 1e3, "ms")
    figure("a round", times["round"] * 1e3, "ms")
    at_most(f"added to {name}", 100 * (times["round"] / times["alone"] - 1), "%", 10)


def main(folder: str, only: list[str]) -> None:
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    total = STEPS * (RUNS + 1)
    if "transformers" in only:
        heading("20 steps of LoRA on a Llama of 1.1 million parameters")
        app = redpoll.compat.transformers.app(lambda ctx: trainer_with_lora(folder, total))
        compare("Trainer", lambda: trainer_alone(folder), app)
    if "lightning" in only:
        heading("20 steps of a convolutional network of 225,000 parameters")
        app = redpoll.compat.lightning.app(lambda ctx: lightning_parts(total))
        compare("Lightning", lightning_alone, app)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, chosen("transformers", "lightning"))
    finish()
