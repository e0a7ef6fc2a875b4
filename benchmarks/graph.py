"""Redpoll's graph functions beside Dask's, called from Python on the same graphs."""

import functools
import io
import sys
from collections.abc import Callable
from typing import Any

import dask
import dask.optimization
import dask.order
import dask.threaded
import redpoll.graph
import shapes
from dask._task_spec import convert_legacy_graph
from dask.diagnostics import ProgressBar
from measure import at_least, at_most, figure, finish, heading, medians, peak_and_seconds

THREADS = 2
SCHEDULERS = {"Dask": dask.threaded.get, "Redpoll": redpoll.graph.get}


def compare(name: str, theirs: Any, ours: Any, tasks: int, target: float | None) -> None:
    times = medians({"Dask": theirs, "Redpoll": ours}, 3 if name.startswith("get") else 9)
    for who, time in times.items():
        figure(f"{name}, {who}", time / tasks * 1e6, "µs")
    if target is None:
        figure(name, times["Dask"] / times["Redpoll"], "x")
    else:
        at_least(name, times["Dask"] / times["Redpoll"], "x", target)


def functions(name: str, graph: shapes.Graph, keys: list[Any]) -> None:
    heading(f"The {name} graph, {len(graph):,} tasks: the time for each")
    nodes = convert_legacy_graph(graph)
    on_threads = {"num_workers": THREADS}
    # The array's tasks are not trivial, so no target holds for running them.
    for_get = None if name == "array" else 20
    for theirs, ours, arguments, options, target in [
        (dask.threaded.get, redpoll.graph.get, (nodes, keys), on_threads, for_get),
        (dask.order.order, redpoll.graph.order, (nodes,), {}, 10),
        (dask.optimization.fuse, redpoll.graph.fuse, (graph, keys), {}, 5),
        (dask.optimization.cull, redpoll.graph.cull, (nodes, keys), {}, 4),
        (dask.core.toposort, redpoll.graph.toposort, (nodes,), {}, 1),
    ]:
        works = [functools.partial(f, *arguments, **options) for f in (theirs, ours)]
        compare(ours.__name__, *works, len(graph), target)
    assert redpoll.graph.get(nodes, keys) == dask.threaded.get(nodes, keys)
    if name == "chains":
        with ProgressBar(out=io.StringIO()):
            works = [
                functools.partial(get, nodes, keys, **on_threads) for get in SCHEDULERS.values()
            ]
            compare("get under a progress bar", *works, len(graph), None)


def whole_compute() -> None:
    heading("A whole compute() of the array, building its graph included")

    def compute(**options: Any) -> None:
        assert shapes.array_sum(60).compute(num_workers=THREADS, **options) == 120 * 120

    def accelerated() -> None:
        with redpoll.graph.accelerate_dask():
            compute()

    ours = functools.partial(compute, scheduler=redpoll.graph.get)
    times = medians({"Dask": compute, "scheduler=get": ours, "accelerate_dask": accelerated}, 5)
    for name, time in times.items():
        figure(name, time, "s")
        if name != "Dask":
            at_least(name, times["Dask"] / time, "x", 2)


def scale() -> None:
    heading("A tree of a million tasks, and one of 100,000")

    def work(leaves: int) -> tuple[Callable[[], object], int]:
        graph, keys = shapes.tree(leaves)
        nodes = convert_legacy_graph(graph)
        return lambda: redpoll.graph.get(nodes, keys, num_workers=THREADS), len(nodes)

    (small, few), (large, many) = work(50_000), work(500_000)
    times = medians({"small": small, "large": large}, 5)
    figure("get, each of 100,000", times["small"] / few * 1e6, "µs")
    figure("get, each of a million", times["large"] / many * 1e6, "µs")
    at_most("their ratio", times["large"] / many / (times["small"] / few), "x", 1.5)
    peaks = {
        who: peak_and_seconds([sys.executable, __file__, who])[0] for who in ["nobody", *SCHEDULERS]
    }
    figure("peak RSS, the graph alone", peaks["nobody"], "MiB")
    figure("peak RSS, Dask", peaks["Dask"], "MiB")
    at_most("peak RSS, Redpoll", peaks["Redpoll"], "MiB", peaks["Dask"])


def a_million_tasks(who: str) -> None:
    graph, keys = shapes.tree(500_000)
    if who in SCHEDULERS:
        assert SCHEDULERS[who](graph, keys, num_workers=THREADS) == (0,)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        a_million_tasks(sys.argv[1])
    else:
        functions("tree", *shapes.tree(50_000))
        functions("chains", *shapes.chains(1000, 100))
        functions("array", *shapes.array(60))
        whole_compute()
        scale()
        finish()
