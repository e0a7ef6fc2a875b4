"""What nesting costs in aggregation, and the coordinator's memory with a whole language model."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import redpoll
from measure import at_most, chosen, figure, finish, heading, launched, medians

sys.path.append(str(Path(__file__).parent.parent / "tests"))

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = 4
WORKERS_APP = """
    import redpoll

    app = redpoll.App()
    app.train(lambda model, ctx: (model, 1))
"""


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    """A dict for each part of the names, as Flax has them."""
    tree: dict[str, Any] = {}
    for name, tensor in flat.items():
        *path, last = name.split(".")
        branch = tree
        for key in path:
            branch = branch.setdefault(key, {})
        branch[last] = tensor
    return tree


def beside_flat(title: str, updates: list[tuple[dict[str, Any], int]], runs: int) -> None:
    import jax

    heading(title)
    trees = [(nested(model), samples) for model, samples in updates]
    of_jax = [(jax.device_put(tree), samples) for tree, samples in trees]
    given = {"flat": updates, "nested": trees, "nested, JAX's arrays": of_jax}
    flat, tree, _ = (redpoll.aggregate(each).model for each in given.values())
    assert jax.tree.all(jax.tree.map(np.array_equal, nested(flat), tree))
    works = {name: lambda each=each: redpoll.aggregate(each) for name, each in given.items()}
    times = medians(works, runs)
    for name, time in times.items():
        figure(name, time * 1e3, "ms")
    at_most("nested, over flat", 100 * (times["nested"] / times["flat"] - 1), "%", 10)


def nesting() -> None:
    from workloads import noisy, resnet18

    beside_flat("FedAvg of 32 updates of ResNet-18", noisy(resnet18(), 32), 21)
    names = [f"layers.{n}.attention.{x}.lora_{y}" for n in range(30) for x in "qv" for y in "AB"]
    adapter = {name: np.zeros((8, 576), np.float32) for name in names}
    beside_flat("FedAvg of 32 LoRA adapters: 120 tensors of 18 kB", noisy(adapter, 32), 101)


def peak() -> float:
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def coordinator(way: str) -> None:
    """Prints the model's MiB, and the peak of a run beyond what importing the framework takes."""
    from fleets import Fleet
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()
    before, app, sizes = peak(), redpoll.App(), []

    @app.init
    def init(ctx: redpoll.Context) -> Any:
        net = LlamaForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
        sizes.append(sum(x.nbytes for x in net.parameters()) / 2**20)
        return net.state_dict()

    app.train(lambda model, ctx: (model, 1))
    with tempfile.TemporaryDirectory() as folder, Fleet(folder, WORKERS_APP) as fleet:
        runner = redpoll.FleetRunner.listen("127.0.0.1:0") if way == "fleet" else None
        run = redpoll.Run(app, CLIENTS, out=f"{folder}/out", runner=runner)
        for index in range(CLIENTS if way == "fleet" else 0):
            fleet.worker(str(index), url=f"{folder}/out/join.url")
        seconds = [r.seconds for r in run.rounds(3)]
    print(sizes[0], peak() - before, seconds[-1])


def memory() -> None:
    heading(f"All of SmolLM2-135M in float32, from Transformers, with {CLIENTS} clients")
    for way in "simulated", "fleet":
        command = launched([sys.executable, __file__, "--coordinator", way])
        printed = subprocess.check_output(command, timeout=900)
        model, grown, seconds, _ = map(float, printed.split()[-4:])
        figure(f"a round, {way}", seconds, "s", f"the model has {model:,.0f} MiB")
        at_most(f"the coordinator's peak, {way}", grown, "MiB", 3 * model + 200)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--coordinator"]:
        coordinator(sys.argv[2])
    else:
        for part in chosen("nesting", "memory"):
            {"nesting": nesting, "memory": memory}[part]()
        finish()
