"""The peak memory of `redpoll aggregate`. It needs 10 GB in the temporary folder."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import redpoll
from measure import at_most, figure, finish, heading, peak_and_seconds
from workloads import resnet18_path, smollm2_path

COMMAND = [sys.executable, "-m", "redpoll", "aggregate"]
OPTIMISERS = {"fedavgm": 1, "fedadagrad": 1, "fedadam": 2, "fedyogi": 2}
OTHERS = ["fedavg", "median", "trimmed-mean", "krum:faulty=4", "bulyan:faulty=4"]


def write_clients(source: str, count: int, folder: Path) -> list[str]:
    """Files of their own, in which each float's last bits differ."""
    model, paths = redpoll.load(source), []
    for client in range(count):
        changed = {
            name: x if x.dtype.kind == "i" else (x.view(f"u{x.itemsize}") ^ client).view(x.dtype)
            for name, x in model.items()
        }
        redpoll.save(changed, folder / f"{client}.safetensors")
        paths.append(f"{folder}/{client}.safetensors:{50 + client}")
    return paths


def smollm2(folder: Path) -> None:
    heading("redpoll aggregate, 32 files of SmolLM2-135M (bf16, 8.6 GB)")
    files = write_clients(smollm2_path(), 32, folder)
    peak, time = peak_and_seconds([*COMMAND, *files, "-o", folder / "out.safetensors"])
    at_most("peak RSS", peak, "MiB", 600)
    figure("time, files in the page cache", time, "s")


def every_strategy(folder: Path) -> None:
    source = resnet18_path()
    size = sum(np.asarray(x).nbytes for x in redpoll.load(source).values()) / 2**20
    files = write_clients(source, 200, folder)
    for count in (32, 200):
        heading(f"redpoll aggregate, {count} files of ResNet-18: peak RSS")
        for strategy in [*OTHERS, *OPTIMISERS]:
            command = [*COMMAND, *files[:count], "-o", folder / "out.safetensors"]
            command += ["--strategy", strategy]
            if strategy in OPTIMISERS:
                command += ["--model", source, "--state", folder / f"{strategy}-{count}"]
                peak_and_seconds(command)
            peak, _ = peak_and_seconds(command)
            at_most(strategy, peak, "MiB", (3 + OPTIMISERS.get(strategy, 0)) * size + 200)


if __name__ == "__main__":
    for benchmark in (smollm2, every_strategy):
        with tempfile.TemporaryDirectory() as temporary:
            benchmark(Path(temporary))
    finish()
