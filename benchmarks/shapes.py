"""Graphs for the benchmarks. The tests use the hard shapes too."""

import functools
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import dask.order
import numpy as np
from dask._task_spec import Task, TaskRef, convert_legacy_graph

Graph = dict[Any, Any]


def noop(*arguments: object) -> int:
    return 0


def tree(leaves: int) -> tuple[Graph, list[Any]]:
    graph: Graph = {("t", 0, i): (noop,) for i in range(leaves)}
    width, depth = leaves, 0
    while width > 1:
        below = [("t", depth, i) for i in range(width)]
        width, depth = (width + 1) // 2, depth + 1
        graph.update({("t", depth, i): (noop, *below[2 * i : 2 * i + 2]) for i in range(width)})
    return graph, [("t", depth, 0)]


def chains(count: int, length: int) -> tuple[Graph, list[Any]]:
    graph = {
        ("c", i, j): (noop, ("c", i, j - 1)) if j else (noop,)
        for i in range(count)
        for j in range(length)
    }
    return graph, [("c", i, length - 1) for i in range(count)]


def array_sum(blocks: int) -> Any:
    x = da.ones((2 * blocks, 2 * blocks), chunks=2)
    return (x + x.T - x.mean(axis=0)).sum()


def array(blocks: int) -> tuple[Graph, list[Any]]:
    total = array_sum(blocks)
    return dict(total.__dask_graph__()), total.__dask_keys__()


def _noise(rows: int, columns: int, seed: int = 0) -> Any:
    """So many blocks of 4 by 4."""
    return da.random.default_rng(seed).random((4 * rows, 4 * columns), chunks=4)


def shared_means(n: int) -> list[Any]:
    u, v = _noise(5 * n, 2, 1), _noise(5 * n, 2, 2)
    return [(u * u).mean(axis=0), (v * v).mean(axis=0), (u * v).mean(axis=0)]


def anomaly(n: int) -> list[Any]:
    x = da.random.default_rng(0).random((10 * n, 4), chunks=(1, -1))
    groups = np.arange(10 * n) % 5
    means = da.stack([x[group::5].mean(axis=0) for group in range(5)])
    return [(x - means[groups]).mean(axis=0)]


def overlap(n: int) -> list[Any]:
    return [_noise(n, n).map_overlap(np.negative, depth=1, boundary="none").sum()]


def rechunk_store(n: int) -> list[Any]:
    parts = [da.random.default_rng(i).random((110, 8), chunks=(100, 2)) for i in range(n)]
    x = da.concatenate(parts).rechunk((100, 2))
    return [x.store(np.empty(x.shape), lock=False, compute=False)]


def two_reductions(n: int) -> list[Any]:
    y = _noise(n, n) + 1
    return [y.sum(axis=0), y.max(axis=1)]


def cumulative(n: int) -> list[Any]:
    x = _noise(2 * n, 3)
    return [(x.cumsum(axis=0) * (x * x).cumsum(axis=0)).sum(axis=1)]


def matmul(n: int) -> list[Any]:
    x = y = _noise(max(n // 3, 2), max(n // 3, 2))
    for _ in range(3):
        y = y @ x
    return [y.sum()]


HARD: list[Callable[[int], list[Any]]] = [
    shared_means,
    anomaly,
    overlap,
    rechunk_store,
    two_reductions,
    cumulative,
    matmul,
]


def graph_of(collections: list[Any], optimized: bool) -> tuple[Graph, list[Any]]:
    expression = dask.base.collections_to_expr(collections, optimized).optimize()
    keys = list(dask.core.flatten(expression.__dask_keys__()))
    return dict(expression.__dask_graph__()), keys


def planned_peak(graph: Graph, order: dict[Any, int]) -> int:
    return max(dask.order.diagnostics(graph, o=order)[1])


def real_peak(graph: Graph, keys: list[Any], get: Callable[..., Any], threads: int) -> int:
    """The most results that exist at once. Each is put in a box, whose end is counted."""
    alive: set[int] = set()
    counts = []

    class Box:
        def __init__(self, value: Any) -> None:
            self.value = value
            alive.add(id(self))
            counts.append(len(alive))

        def __del__(self) -> None:
            alive.remove(id(self))

    def run(node: Callable[[Any], Any], inputs: list[Any], *boxes: Box) -> Box:
        return Box(node({key: box.value for key, box in zip(inputs, boxes, strict=True)}))

    boxed = {}
    for key, node in convert_legacy_graph(graph).items():
        inputs = list(node.dependencies)
        boxed[key] = Task(key, functools.partial(run, node, inputs), *map(TaskRef, inputs))
    get(boxed, keys, num_workers=threads)
    return max(counts)
