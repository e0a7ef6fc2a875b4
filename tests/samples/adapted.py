"""A sample of what the adapters and a Flower project's own rounds keep in a run's state.

To make one: in `tests`, `python -m samples.adapted samples/FOLDER`.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import redpoll
import torch

FLOWER_PROJECT = Path(__file__).parents[1] / "flower_apps/schedule"
# The first resumes from a snapshot, and the second by a replay.
FLOWER_CONFIGS = {"snapshot": "own-start=false", "replay": "own-start=true"}

# Nothing here is random but the order of the rows, so that processors differ only in rounding.
ROWS = [{"x": torch.tensor([x, 1.0]), "labels": torch.tensor([3.0 - x])} for x in range(7)]


def filled(net):
    for parameter in net.parameters():
        torch.nn.init.constant_(parameter, 0.5)
    return net


def make_trainer(ctx):
    import peft
    import transformers

    class Line(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(2, 1)

        def forward(self, x, labels):
            return {"loss": torch.nn.functional.mse_loss(self.line(x), labels)}

    net = filled(peft.get_peft_model(Line(), peft.LoraConfig(r=1, target_modules=["line"])))
    args = transformers.TrainingArguments(
        per_device_train_batch_size=2, learning_rate=0.1, max_steps=9
    )
    return transformers.Trainer(net, args, train_dataset=ROWS)


def make_lightning(ctx):
    import lightning

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.line(batch["x"]), batch["labels"])

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    loader = torch.utils.data.DataLoader(ROWS, 2, shuffle=True)
    return lightning.Trainer(max_steps=9), filled(Line()), loader


MAKERS = {"transformers": make_trainer, "lightning": make_lightning}


def play(adapter, out, last):
    """Each round ends within an epoch."""
    app = getattr(redpoll.compat, adapter).app(MAKERS[adapter], version="sample")
    run = redpoll.Run(app, 1, out=out, runner=redpoll.LocalRunner(0), config={"steps": 3})
    return list(run.rounds(last))


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir()
    for adapter in MAKERS:
        play(adapter, folder / adapter, 2)
        # An export is in its framework's format, not in one of ours.
        shutil.rmtree(folder / adapter / "export")
    for name, config in FLOWER_CONFIGS.items():
        flags = ["--clients=3", "--rounds=2", f"--out={name}", f"--config={config}"]
        command = [sys.executable, "-m", "redpoll", "run", FLOWER_PROJECT, *flags]
        subprocess.run(command, cwd=folder, check=True)
    (folder / "result.json").unlink()
