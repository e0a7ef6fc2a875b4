"""Masks, noise and the accountant, beside Flower's SecAgg+ and its differential privacy."""

import subprocess
import sys
import tempfile
from pathlib import Path

import flower_privacy
import numpy as np
import redpoll
from measure import at_least, at_most, chosen, figure, finish, heading, seconds
from training import flowers, ours
from workloads import noisy, resnet18

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers import rust_example


def arithmetic(folder: Path) -> None:
    heading("ResNet-18 and 8 clients, in CPU seconds, with no transport")
    base = resnet18()
    models = [base, *(model for model, _ in noisy(base, 8))]
    paths = [folder / f"{number}.safetensors" for number in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        redpoll.save(model, path)
    printed = subprocess.check_output([rust_example("timings", "--release"), *paths], text=True)
    own = {name: float(value) for name, value in map(str.split, printed.splitlines())}
    old, *updates = (list(model.values()) for model in models)
    theirs = flower_privacy.secure_mean(updates)
    theirs["noise"] = flower_privacy.clip_and_noise(old, updates)
    for part, name, target in [
        ("mask", "a client's encoding and masking", 5),
        ("unmask", "the server's unmasking", 3.5),
        ("noise", "clipping and noise", 1),
    ]:
        figure(name, own[part], "s", f"Flower: {theirs[part]:.2f} s")
        at_least(f"{part}, over Flower", theirs[part] / own[part], "x", target)
    print(f"  the mean's largest error is {own['error']:.1e}; Flower's is {theirs['error']:.1e}")


def main(folder: Path, only: list[str]) -> None:
    model = folder / "model.safetensors"
    if "arithmetic" in only:
        arithmetic(folder)
    if "round" in only:
        heading("A whole round of ResNet-18 under --listen, with 8 clients")
        redpoll.save(resnet18(), model)
        theirs, their_peak = flowers(model, 8, 5)
        figure("Flower, with no security", theirs, "s", f"peak {their_peak:,.0f} MiB")
        own, peak = ours(model, 8, 7, terms=["--secure"])
        figure("Redpoll, with --secure", own, "s")
        at_least("over Flower", theirs / own, "x", 1.5)
        at_most("the coordinator's peak, 8 clients", peak, "MiB", 340)
    if "many" in only:
        heading("1 MB and 1,000 workers in Rust, with --secure")
        redpoll.save({"w": np.ones(250_000, np.float32)}, model)
        own, peak = ours(model, 1000, 5, rust_example("worker", "--release"), ["--secure"])
        at_most("a round", own, "s", 15)
        figure("the coordinator's peak, 1,000 workers", peak, "MiB")
    if "accountant" in only:
        heading("The accountant, for 30,000 sampled rounds")
        settings = [(z, q, 30_000, 1e-6) for z in (0.5, 1, 4) for q in (1e-4, 1e-2, 0.5)]
        slowest = max(seconds(lambda x=x: redpoll.privacy.epsilon(*x)) for x in settings)
        at_most("epsilon, the slowest of nine settings", slowest, "s", 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), chosen("arithmetic", "round", "many", "accountant"))
    finish()
