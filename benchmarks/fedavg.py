"""FedAvg of 32 ResNet-18 updates in memory, beside Flower and PyTorch."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import redpoll
import torch
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords
from measure import at_least, at_most, figure, finish, heading, medians
from workloads import noisy, resnet18


def main() -> None:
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
    main()
    finish()
