"""One PyTorch run on real workers meets a full store, a restored backup and a NaN metric."""

import math
import shutil
from pathlib import Path

import pytest
from clients import began, held
from disks import SmallDisk
from fleets import Fleet
from helpers import command, history

APP = """
    import os, time
    from pathlib import Path
    import redpoll, torch

    app = redpoll.App()

    def network():
        layers = [torch.nn.Linear(64, 512), torch.nn.BatchNorm1d(512), torch.nn.ReLU()]
        return torch.nn.Sequential(*layers, torch.nn.Dropout(), torch.nn.Linear(512, 1))

    def loss_of(net, ctx):
        x = torch.randn(32, 64) + ctx.index
        return (net(x).squeeze() - x[:, 0]).square().mean()

    app.init(lambda ctx: network().state_dict())

    @app.train
    def train(model, ctx):
        Path(f"{ctx.client}-{ctx.round}.began").write_text(str(os.getpid()))
        while Path(f"{ctx.client}-{ctx.round}.hold").exists():
            time.sleep(0.01)
        net = network()
        net.load_state_dict(model)
        optimiser = torch.optim.Adam(net.parameters())
        if ctx.state:
            optimiser.load_state_dict(ctx.state)
        for _ in range(3):
            optimiser.zero_grad()
            loss_of(net, ctx).backward()
            optimiser.step()
        ctx.state = optimiser.state_dict()
        return net.state_dict(), 32

    @app.evaluate
    def evaluate(model, ctx):
        net = network().eval()
        net.load_state_dict(model)
        return redpoll.Score(32, {"loss": loss_of(net, ctx) * float(ctx.config.get("factor", 1))})
"""
FLAGS = ["--clients=a,b,c", "--rounds=8", "--strategy=fedavgm", "--quorum=0.5"]
FLAGS += ["--keep-best=evaluate.loss:min"]


@pytest.mark.slow
def test_it_ends_on_the_bits_of_an_undisturbed_run():
    with SmallDisk("disk") as disk, Fleet(app=APP) as fleet:

        def start(verb, *flags):
            return fleet.start(verb, "app.py", "--store=disk/store", *flags, program=disk.redpoll)

        holds = {number: held(f"a-{number}") for number in (2, 4, 7)}
        for name, factor in zip("abc", ["1", "1", '"nan"'], strict=True):
            start("worker", f"--name={name}", "--threads=1", f"--set=factor={factor}")
        run = start("run", "--out=out", *FLAGS)

        began("a-2"), disk.fill(), holds[2].unlink()
        run.says("the store .* is full"), disk.make_room()

        began("a-4"), command("backup", "out", "backup"), holds[4].unlink()
        began("a-7"), run.kill(), holds[7].unlink()
        shutil.rmtree("out"), shutil.copytree("backup", "out")
        printed = run.start().ends(0, 200)

    assert "going on after round 3" in printed
    assert "round 8: evaluate.loss is NaN or infinite at client c" in printed
    assert [(x["round"], x["clients"], x["failures"]) for x in history("out")] == [
        (number, list("abc"), {}) for number in range(1, 9)
    ]
    assert all(math.isfinite(line["metrics"]["evaluate.loss"]) for line in history("out"))
    assert Path("out/best.safetensors").exists()
    command("run", "app.py", "--out=calm", *FLAGS)
    ours, calm = (Path(out, "model.safetensors").read_bytes() for out in ("out", "calm"))
    assert ours == calm
