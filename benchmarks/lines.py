"""Compression beside PyTorch, rounds over a slow line that drops, and asynchronous rounds."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import redpoll
import torch
from measure import at_least, at_most, chosen, figure, finish, heading, launched, medians
from workloads import noisy, resnet18

ROOT = Path(__file__).parent.parent
sys.path += [str(ROOT / "tests"), str(ROOT / "examples/fashion")]
from fleets import Fleet, Relay  # noqa: E402
from helpers import REDPOLL, history, rust_example  # noqa: E402

RATE, ROUND_TRIP = 20e6 / 8, 0.05
BOTH_WAYS = ["--compress=int4", "--compress-down=int8"]
APP = """
    import redpoll
    app = redpoll.App()
    app.train(lambda model, ctx: ({name: x * 1.001 for name, x in model.items()}, 100))
"""


def in_pytorch(scheme: str, old: torch.Tensor, new: torch.Tensor, lost: torch.Tensor) -> object:
    """The same steps for one flat tensor of whole blocks. It keeps the feedback in `lost`."""
    size, top = {"int8": (256, 127), "int4": (64, 7), "topk": (4096, 127)}[scheme]
    blocks = (new - old if scheme == "int8" else lost.add_(new - old)).view(-1, size)
    if scheme == "topk":
        largest, indices = blocks.abs().topk(41, sorted=False)
        scales = largest.amax(1, keepdim=True) / top
        levels = (blocks.gather(1, indices) / scales).round_()
        blocks.scatter_add_(1, indices, -levels * scales)
        return scales, indices.short(), levels.char()
    scales = blocks.abs().amax(1, keepdim=True) / top
    levels = (blocks / scales).round_()
    if scheme == "int8":
        return scales, levels.char()
    blocks.addcmul_(levels, scales, value=-1)
    levels = levels.char()
    return scales, levels[:, ::2] & 15 | levels[:, 1::2] << 4


def coding(folder: Path) -> None:
    heading("Coding ResNet-18, with the difference and the feedback, on all cores")
    base = resnet18()
    [(new, _)] = noisy(base, 1)
    redpoll.save(new, folder / "new.safetensors")
    paths = [folder / "model.safetensors", folder / "new.safetensors"]
    printed = subprocess.check_output([rust_example("coding", "--release"), *paths], text=True)
    size = sum(x.nbytes for x in base.values())
    # PyTorch gets the easier work: one tensor, cut to whole blocks.
    old, flat = (torch.cat([torch.tensor(x).ravel() for x in it.values()]) for it in (base, new))
    old, flat = (x[: len(x) // 4096 * 4096] for x in (old, flat))
    for scheme, own, decoding, coded in map(str.split, printed.splitlines()):
        lost = torch.zeros_like(old)
        works = {scheme: lambda s=scheme, e=lost: in_pytorch(s, old, flat, e)}
        theirs = medians(works, 15)[scheme]
        at_least(scheme, size / float(own) / 1e9, "GB/s", 1 if scheme == "topk" else 2)
        figure("  PyTorch", size / theirs / 1e9, "GB/s")
        at_least(f"  {scheme} over PyTorch", theirs / float(own), "x", 3)
        figure("  decoding", size / float(decoding) / 1e9, "GB/s")
        least = {"int8": 3.9, "int4": 7, "topk": 100}[scheme]
        at_least(f"  {scheme} against float32", size / int(coded), "x", least)


def on_a_line(
    model: Path, rounds: int, flags: Sequence[str] = (), cut_every: float = 0
) -> tuple[list[dict[str, float]], int]:
    """The rounds of one client, and the bytes that have crossed its line."""
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, APP) as fleet:
        run = fleet.run("--clients=1", f"--rounds={rounds}", f"--model={model}", *flags)
        line = fleet.enter_context(Relay(fleet.port, delay=ROUND_TRIP / 2, rate=RATE))
        fleet.worker("a", f"--via={line.address}")
        if cut_every:
            line.cut_every(cut_every)
        run.ends(0, 900)
        return history(Path(folder, "out")), sum(line.carried.values())


def line(model: Path) -> None:
    heading("A round of ResNet-18 over a line of 20 Mbit/s and 50 ms, from commit to commit")
    seconds = []
    for name, flags in [("plain", []), ("int4 up and int8 down", BOTH_WAYS)]:
        (first, second), _ = on_a_line(model, 2, flags)
        seconds.append(second["time"] - first["time"])
        needed = (second["bytes_up"] + second["bytes_down"]) / RATE
        figure(name, seconds[-1], "s", f"its bytes need {needed:.2f} s")
        at_most(f"  {name}, over that", seconds[-1] / needed, "x", 1.2)
    at_least("compressed over plain", seconds[0] / seconds[1], "x", 4.5)
    [only], carried = on_a_line(model, 1, cut_every=1.5)
    figure("plain, cut every 1.5 s", only["seconds"], "s")
    at_most(
        "  bytes over the payloads", carried / (only["bytes_up"] + only["bytes_down"]), "x", 1.5
    )


def memory(model: Path) -> None:
    heading("The coordinator's peak with ResNet-18, on loopback")
    asynchronous = "--asynchronous=every=4,concurrency={}"
    for name, flags, rounds in [("compressed", BOTH_WAYS, 3), ("asynchronous", [asynchronous], 24)]:
        for clients in (8, 32):
            with tempfile.TemporaryDirectory() as folder, Fleet(folder, APP) as fleet:
                own = [f"--clients={clients}", f"--rounds={rounds}", f"--model={model}"]
                own += [flag.format(clients) for flag in flags]
                run = fleet.run(*own, program=launched(REDPOLL))
                for number in range(clients):
                    fleet.worker(number, "--once", waits=False)
                at_most(
                    f"{name}, {clients} clients", float(run.ends(0, 900).split()[-1]), "MiB", 340
                )


def learning() -> None:
    import slow_lines

    heading("Fashion-MNIST on very uneven clients, as examples/fashion/slow_lines.py has it")
    ends = {
        name: 100 * slow_lines.by_bytes(settings, 30)[-1].accuracy
        for name, settings in slow_lines.COMPRESSIONS.items()
    }
    figure("plain, after 30 rounds", plain := ends.pop("plain"), "%")
    for name, accuracy in ends.items():
        at_most(f"  points that {name} loses", plain - accuracy, "", 3 if "topk" in name else 0.5)
    for title, config, goal in [
        ("equal work, alpha 0.5", slow_lines.EQUAL_WORK, slow_lines.GOAL),
        ("an epoch each, alpha 0.1", {}, 0.75),
    ]:
        heading(f"Simulated time to {goal:.0%} when speeds differ tenfold: {title}")
        times = {}
        for name, settings in slow_lines.TIMINGS.items():
            seconds = 1200 if name == "synchronous" else 400
            curves = (
                slow_lines.by_time(settings, seconds, config=config, seed=x) for x in range(3)
            )
            each = sorted(slow_lines.first_at(goal, curve) for curve in curves)
            times[name] = each[1].cost
            figure(name, times[name], "s", f"the median of {[point.cost for point in each]}")
            figure(f"  {name} updates until then", each[1].updates, "")
        share = times["asynchronous"] / times["synchronous"]
        at_most(f"their ratio, with {title}", share, "x", 1 / 3)


if __name__ == "__main__":
    only = chosen("coding", "line", "memory", "learning")
    with tempfile.TemporaryDirectory() as scratch:
        redpoll.save(resnet18(), path := Path(scratch, "model.safetensors"))
        if "coding" in only:
            coding(Path(scratch))
        if "line" in only:
            line(path)
        if "memory" in only:
            memory(path)
    if "learning" in only:
        learning()
    finish()
