"""The most bytes and results that are alive at once, under Dask and under Redpoll."""

import statistics
from collections.abc import Callable
from typing import Any

import dask.order
import dask.threaded
import live_bytes
import redpoll.graph
import reductions
import shapes
from measure import at_most, figure, finish, heading

SIZE, THREADS, RUNS = 12, 2, 7
EXPRESSIONS = 200


def accelerated(graph: shapes.Graph, keys: list[Any], **options: Any) -> Any:
    """Dask's own threads, in Redpoll's order."""
    with redpoll.graph.accelerate_dask():
        return dask.threaded.get(graph, keys, **options)


OURS = {"get": redpoll.graph.get, "Dask in our order": accelerated}


def median_peak(
    graph: shapes.Graph, keys: list[Any], get: Callable[..., Any], threads: int
) -> live_bytes.Peak:
    runs = 1 if threads == 1 else 3
    peaks = [live_bytes.peak(graph, keys, get, num_workers=threads) for _ in range(runs)]
    return sorted(peaks)[runs // 2]


def bytes_of_shapes() -> None:
    for shape in reductions.SHARED + shapes.HARD:
        graph, keys = shapes.graph_of(shape(SIZE), optimized=True)
        heading(f"{shape.__name__}, {len(graph):,} tasks: the most bytes alive")
        for threads in (1, THREADS):
            theirs = median_peak(graph, keys, dask.threaded.get, threads)
            figure(f"Dask, threads: {threads}", theirs.bytes / 1024, "KiB")
            for name, get in OURS.items():
                ours = median_peak(graph, keys, get, threads)
                label = f"{name}, threads: {threads}"
                at_most(label, ours.bytes / 1024, "KiB", theirs.allowed / 1024)


def bytes_of_expressions() -> None:
    heading(f"{EXPRESSIONS} random expressions on one thread: the most bytes alive")
    peaks: dict[str, list[tuple[int, live_bytes.Peak]]] = {name: [] for name in OURS}
    for seed in range(EXPRESSIONS):
        graph, keys = shapes.graph_of(reductions.expression(seed), optimized=seed % 4 > 0)
        theirs = median_peak(graph, keys, dask.threaded.get, 1)
        for name, get in OURS.items():
            peaks[name].append((median_peak(graph, keys, get, 1).bytes, theirs))
    for name, pairs in peaks.items():
        ratios = [ours / theirs.bytes for ours, theirs in pairs]
        figure(f"{name}, geometric mean over Dask's", statistics.geometric_mean(ratios), "x")
        worst = max(ours / theirs.allowed for ours, theirs in pairs)
        at_most(f"{name}, the worst over its target", worst, "x", 1)


def counts() -> None:
    for shape in shapes.HARD:
        graph, keys = shapes.graph_of(shape(SIZE), optimized=True)
        heading(f"{shape.__name__}, {len(graph):,} tasks: the most results alive")
        theirs = shapes.planned_peak(graph, dask.order.order(graph))
        figure("in Dask's order", theirs, "")
        at_most("in Redpoll's", shapes.planned_peak(graph, redpoll.graph.order(graph)), "", theirs)
        theirs, ours = (
            statistics.median(shapes.real_peak(graph, keys, get, THREADS) for _ in range(RUNS))
            for get in (dask.threaded.get, redpoll.graph.get)
        )
        figure("on Dask's threads", theirs, "")
        at_most("on Redpoll's", ours, "", theirs)


if __name__ == "__main__":
    bytes_of_shapes()
    bytes_of_expressions()
    counts()
    finish()
