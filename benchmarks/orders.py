"""How many results are alive at once on the hard shapes, under Dask and under Redpoll."""

import statistics

import dask.order
import dask.threaded
import redpoll.graph
import shapes
from measure import at_most, figure, finish, heading

SIZE, THREADS, RUNS = 12, 2, 7


def main() -> None:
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
    main()
    finish()
