"""Computations whose results differ in size: statistics of shared inputs, and random expressions.

Each shape takes a number of chunks along an axis, and gives collections to compute together.
"""

import itertools
import random
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np

SIDE = 64
"""A chunk is a square of so many float64s."""
CHUNK = 8 * SIDE * SIDE


def _grid(rows: int, columns: int, seed: int = 0) -> Any:
    return da.random.default_rng(seed).random((SIDE * rows, SIDE * columns), chunks=SIDE)


def _load(index: int) -> Any:
    return np.full((SIDE, SIDE), float(index))


def _delayed(function: Callable[..., Any]) -> Any:
    return dask.delayed(function, pure=True)


def delayed_statistics(n: int) -> list[Any]:
    chunks = [_delayed(_load)(i) for i in range(5 * n)]
    return [_delayed(sum)([_delayed(f)(c) for c in chunks]) for f in (np.sum, np.max, np.min)]


def delayed_pairs(n: int) -> list[Any]:
    """One function makes both the large results and the small ones."""
    apply = _delayed(lambda function, *arrays: function(*arrays))
    chunks = [_delayed(_load)(i) for i in range(5 * n)]
    steps = [apply(np.subtract, *pair) for pair in itertools.pairwise(chunks)]
    parts = [(np.sum, chunks), (np.max, chunks), (np.std, steps), (np.min, steps)]
    return [_delayed(max)([apply(f, array) for array in arrays]) for f, arrays in parts]


def delayed_folds(n: int) -> list[Any]:
    chunks, totals = [_delayed(_load)(i) for i in range(5 * n)], []
    for f, way in [(np.sum, 1), (np.max, -1), (np.min, 1)]:
        total = 0
        for chunk in chunks[::way]:
            total = _delayed(max)(total, _delayed(f)(chunk))
        totals.append(total)
    return totals


def statistics(n: int) -> list[Any]:
    x = _grid(n, n)
    return [x.sum(), x.max(), x.min(), x.std()]


def flat_statistics(n: int) -> list[Any]:
    x = _grid(5 * n, 1)
    return [f(x, split_every=1000) for f in (da.sum, da.max, da.min)]


def unlike_trees(n: int) -> list[Any]:
    x = _grid(n, n)
    return [x.sum(split_every=4), x.max(split_every=9), x.min(split_every=64)]


def both_axes(n: int) -> list[Any]:
    x = _grid(n, n)
    return [x.mean(axis=0), x.mean(axis=1), x.std(axis=0), x.max(axis=1), x.sum()]


def histograms(n: int) -> list[Any]:
    x = _grid(5 * n, 1)
    return [da.histogram(y, bins=8, range=(0, 1))[0] for y in (x, x * x, 1 - x)] + [x.mean()]


def covariances(n: int) -> list[Any]:
    arrays = [_grid(3 * n, 1, seed) for seed in range(3)]
    return [(u * v).mean(axis=0) for i, u in enumerate(arrays) for v in arrays[i:]]


def standardized(n: int) -> list[Any]:
    x = _grid(n, n)
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    return [z.max(), z.min(), (z * z).sum(axis=1)]


def symmetric(n: int) -> list[Any]:
    x = _grid(n, n)
    y = x + x.T
    return [y.sum(axis=0), y.max(), x.min(axis=1)]


def gradients(n: int) -> list[Any]:
    x = _grid(n, n)
    return [abs(da.diff(x, axis=0)).max(), abs(da.diff(x, axis=1)).mean(), x.std()]


def gram(n: int) -> list[Any]:
    x = _grid(3 * n, 2)
    return [x.T @ x, x.mean(axis=0), x.max()]


def stored_with_statistics(n: int) -> list[Any]:
    x = _grid(n, n)
    stored = (x + 1).store(np.empty(x.shape), lock=False, compute=False)
    return [stored, x.mean(), x.max(axis=0), x.min(axis=1)]


def in_memory(n: int) -> list[Any]:
    y = da.from_array(np.ones((SIDE * n, SIDE * n)), chunks=SIDE) * 2
    return [y.sum(axis=0), y.max(axis=1), y.min()]


def _dataset(n: int) -> Any:
    import xarray

    def variable(seed: int) -> tuple[Any, ...]:
        shape, chunks = (8 * 3 * n, 16, 64), (8, 16, 32)
        return ("time", "y", "x"), da.random.default_rng(seed).random(shape, chunks=chunks)

    month = ("time", np.arange(8 * 3 * n) // 8 % 4)
    return xarray.Dataset({"u": variable(1), "v": variable(2)}, {"month": month})


def _arrays(*datasets: Any) -> list[Any]:
    return [variable.data for dataset in datasets for variable in dataset.values()]


def xarray_summary(n: int) -> list[Any]:
    data = _dataset(n)
    data["speed"] = np.hypot(data.u, data.v)
    return _arrays(data.mean("time"), data.std(["y", "x"]), data.max())


def xarray_anomaly(n: int) -> list[Any]:
    groups = _dataset(n).groupby("month")
    anomaly = groups - groups.mean()
    return _arrays(anomaly.std(["y", "x"]), anomaly.max())


def xarray_rolling(n: int) -> list[Any]:
    data = _dataset(n)
    smooth = data.rolling(time=3).mean()
    return _arrays(smooth.max(), (data - smooth).mean(["y", "x"]), data.min())


def _partition(index: int) -> Any:
    import pandas as pd

    values = np.random.default_rng(index).random((SIDE * SIDE // 4, 3))
    frame = pd.DataFrame(values, columns=["a", "b", "c"])
    return frame.assign(key=np.arange(len(frame)) % 5)


def frame_summary(n: int) -> list[Any]:
    import dask.dataframe as dd

    frame = dd.from_map(_partition, range(2 * n))
    return [frame.sum(), frame.max(), frame.min(), frame.groupby("key").mean()]


SHARED: list[Callable[[int], list[Any]]] = [
    delayed_statistics,
    delayed_pairs,
    delayed_folds,
    statistics,
    flat_statistics,
    unlike_trees,
    both_axes,
    histograms,
    covariances,
    standardized,
    symmetric,
    gradients,
    gram,
    stored_with_statistics,
    in_memory,
    xarray_summary,
    xarray_anomaly,
    xarray_rolling,
    frame_summary,
]


def expression(seed: int) -> list[Any]:
    """Two to five results of random operations on one to three arrays."""
    chance = random.Random(seed)
    rows, columns = chance.choice([(6, 6), (8, 8), (12, 3), (4, 10), (40, 1), (20, 2)])
    arrays = [_grid(rows, columns, i) for i in range(chance.randint(1, 3))]

    def reduced(x: Any, **options: Any) -> Any:
        function = chance.choice([da.sum, da.max, da.mean, da.std])
        axis, width = chance.choice([0, 1, None]), chance.choice([None, None, 8, 100])
        return function(x, axis=axis, split_every=width, **options)

    def axis() -> int:
        return chance.randrange(2)

    operations: list[Callable[[Any, Any], Any]] = [
        lambda x, y: x + y,
        lambda x, y: x * y,
        lambda x, y: np.sin(x),
        lambda x, y: x > 0.5 * y.astype("f4") if x.dtype != "f8" else x.astype("f4"),
        lambda x, y: x - reduced(y, keepdims=True),
        lambda x, y: x + y.T if rows == columns else x + y[::-1],
        lambda x, y: x.cumsum(axis=axis()),
        lambda x, y: da.roll(x, SIDE, axis()).rechunk(SIDE) + y,
        lambda x, y: x.map_overlap(np.abs, depth={axis(): 2}, boundary="none"),
        lambda x, y: abs(x.rechunk((2 * SIDE, SIDE // 2))).rechunk(SIDE),
        lambda x, y: x @ y[: SIDE * columns] if columns <= 3 else da.maximum(x, y),
    ]
    for _ in range(chance.randint(1, 5)):
        x, y = (1.0 * a if a.dtype == bool else a for a in chance.choices(arrays, k=2))
        arrays.append(chance.choice(operations)(x, y))
    chosen = [arrays[-1], *chance.choices(arrays, k=chance.randint(1, 4))]
    return [x if chance.random() < 0.06 else reduced(x) for x in chosen]
