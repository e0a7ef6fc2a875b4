"""Compiles a kernel, uploads it to three workers, one behind a proxy, and prints their timings.

python examples/kernel/timings.py

It starts the whole fleet on this machine. For real devices, keep `measure` and cross-compile.
"""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import redpoll

FLAGS = {"plain": ["-O1"], "vectorised": ["-O3", "-ffast-math"]}


def measure(manager: redpoll.ManagerSession, name: str, libraries: list[Path]) -> list[float]:
    """The seconds that each library's kernel takes on the worker called `name`."""
    x, seconds = np.full(100_000, 0.5, np.float32), []
    with manager.request(name, timeout=60) as worker:
        for library in libraries:
            worker.upload(library)
            module = worker.load_module(library.name)
            assert module.get_function("dot")(x, x) == 25_000
            timer = module.time_evaluator("dot", redpoll.device.cpu(0), number=100, repeat=5)
            seconds.append(timer(x, x).median)
    return seconds


def build(folder: Path, name: str) -> Path:
    source, library = Path(__file__).with_name("dot.c"), folder / f"{name}.so"
    include = f"-I{redpoll.get_include()}"
    subprocess.run(["cc", "-c", "-fPIC", *FLAGS[name], include, source], cwd=folder, check=True)
    subprocess.run(["cc", "-shared", "dot.o", "-o", library], cwd=folder, check=True)
    return library


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(*arguments: str) -> str:
            """Starts a command, and gives the last word of its first line: an address."""
            command = [sys.executable, "-m", "redpoll", *arguments]
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process.stdout.readline().split()[-1]

        address = start("manager", "--listen", "127.0.0.1:0", "--dir", ".")
        gateway = start("proxy", "--listen", "127.0.0.1:0", "--to", address)
        ways = {"lab-1": [], "lab-2": [], "factory": ["--via", gateway]}
        for name, way in ways.items():
            start("worker", "--join", "join.url", "--name", name, "--allow-code", *way)

        libraries = [build(folder, name) for name in FLAGS]
        manager = redpoll.connect_manager(folder / "admin.url")
        print(f"{'worker':9}{'way':8}" + "".join(f"{name:>13}" for name in FLAGS))
        for name, way in ways.items():
            times = "".join(f"{x * 1e6:10.1f} µs" for x in measure(manager, name, libraries))
            print(f"{name:9}{'proxy' if way else 'direct':8}{times}")


if __name__ == "__main__":
    main()
