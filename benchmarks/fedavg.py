"""FedAvg of updates in memory, beside Flower, PyTorch, and merely reading their bytes."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import redpoll
import torch
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords
from measure import at_least, at_most, chosen, figure, finish, heading, medians
from workloads import Model, noisy, resnet18, resnet50


def reader(models: list[Model]) -> Callable[[], int]:
    """A function that reads every byte of `models`, as fast as this machine can."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read_bytes.rs"), f"{folder}/read_bytes.so"
        flags = ["--edition=2021", "--crate-type=cdylib", "-O", "-C", "target-cpu=native"]
        subprocess.run(["rustc", *flags, source, "-o", library], check=True, timeout=300)
        xor_of_all = ctypes.CDLL(library).xor_of_all
    xor_of_all.restype = ctypes.c_uint32
    arrays = [model[name] for name in models[0] for model in models]
    assert all(x.flags.c_contiguous and x.itemsize == 4 for x in arrays)
    starts = (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
    lengths = (ctypes.c_size_t * len(arrays))(*(x.size for x in arrays))
    read = partial(xor_of_all, starts, lengths, *map(ctypes.c_size_t, (len(arrays), len(models))))
    assert read() == np.bitwise_xor.reduce(
        [np.bitwise_xor.reduce(x.view("u4"), None) for x in arrays]
    )
    return read


def beside_reading() -> None:
    heading("FedAvg, 17 ResNet-50 updates in memory")
    updates = noisy(resnet50(), 17)
    models, samples = zip(*updates, strict=True)
    mean = np.average([model["fc.weight"] for model in models], axis=0, weights=samples)
    np.testing.assert_allclose(redpoll.aggregate(updates).model["fc.weight"], mean, atol=1e-6)
    works = {
        "Redpoll": partial(redpoll.aggregate, updates),
        "merely reading the bytes": reader(list(models)),
    }
    times = medians(works, runs=11)
    for name, time in times.items():
        figure(name, time * 1e3, "ms")
    ours, floor = times.values()
    at_most("as a multiple of reading", ours / floor, "x", 1.25)


def beside_peers() -> None:
    updates = noisy(resnet18(), 32)
    records = [
        RecordDict(
            {"a": ArrayRecord({k: Array(v) for k, v in model.items()}), "m": MetricRecord({"n": n})}
        )
        for model, n in updates
    ]
    tensors = [({k: torch.from_numpy(v) for k, v in model.items()}, n) for model, n in updates]
    lists = [(list(model.values()), n) for model, n in tensors]
    total = sum(n for _, n in updates)

    def foreach() -> list[torch.Tensor]:
        sums = [torch.zeros_like(tensor) for tensor in lists[0][0]]
        for model, n in lists:
            torch._foreach_add_(sums, model, alpha=n / total)
        return sums

    def read() -> list[object]:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(lambda u: [v.view("i4").max() for v in u[0].values()], updates))

    for ours, theirs in zip(redpoll.aggregate(updates).model.values(), foreach(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)

    heading(f"FedAvg, 32 ResNet-18 updates in memory ({torch.get_num_threads()} threads)")
    works = {
        "Flower, message API": partial(aggregate_arrayrecords, records, "n"),
        "Redpoll, NumPy arrays": partial(redpoll.aggregate, updates),
        "Redpoll, PyTorch tensors": partial(redpoll.aggregate, tensors),
        "PyTorch, _foreach_add_": foreach,
        "NumPy, merely reading the bytes": read,
    }
    times = medians(works, runs=11)
    for name, time in times.items():
        figure(name, time * 1e3, "ms")
    ours = times["Redpoll, NumPy arrays"]
    at_least("against PyTorch", times["PyTorch, _foreach_add_"] / ours, "x", 2)
    at_least("against Flower", times["Flower, message API"] / ours, "x", 15)

    heading("The same elements in other dtypes")
    works = {"float32": partial(redpoll.aggregate, updates)}
    for dtype in (ml_dtypes.bfloat16, np.float16):
        cast = [({k: v.astype(dtype) for k, v in model.items()}, n) for model, n in updates]
        works[dtype.__name__] = partial(redpoll.aggregate, cast)
    times = medians(works, runs=11)
    figure("float32", times["float32"] * 1e3, "ms")
    for name in ("bfloat16", "float16"):
        at_most(name, times[name] * 1e3, "ms", times["float32"] * 1e3)


if __name__ == "__main__":
    parts = {"resnet18": beside_peers, "resnet50": beside_reading}
    for part in chosen(*parts):
        parts[part]()
    finish()
