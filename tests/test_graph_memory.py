"""The peak of live bytes, beside that of Dask's threaded scheduler."""

import functools
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.threaded
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from dask.callbacks import Callback
from graphs import f, live_bytes, reductions, shapes
from redpoll.graph import accelerate_dask, get, order

by_name = {"ids": lambda shape: shape.__name__}


def accelerated(graph, keys, **options):
    with accelerate_dask():
        return dask.threaded.get(graph, keys, **options)


def in_order(graph, keys, **options):
    """Runs the tasks exactly as `order` has them."""
    uses, results = {key: len(readers) for key, readers in dask.core.get_deps(graph)[1].items()}, {}
    for key in order(graph):
        results[key] = graph[key](results)
        for input in graph[key].dependencies:
            uses[input] -= 1
            if not uses[input] and input not in keys:
                del results[input]


def on_a_pool(graph, keys, num_workers):
    with ThreadPoolExecutor(num_workers) as pool:
        return get(graph, keys, pool=pool)


OBSERVED = functools.partial(get, callbacks=[(None,) * 5])


def assert_within_dasks_peak(collections, optimized, *schedulers):
    # With one thread, no peak depends on timing.
    graph, keys = shapes.graph_of(collections, optimized)
    theirs = live_bytes.peak(graph, keys, dask.threaded.get, num_workers=1)
    assert theirs.bytes >= theirs.chunk > 0
    for scheduler in schedulers:
        ours = live_bytes.peak(graph, keys, scheduler, num_workers=1)
        assert ours.bytes <= theirs.allowed, scheduler


def marked(shape):
    is_slow = shape in (reductions.xarray_anomaly, reductions.xarray_rolling)
    return pytest.param(shape, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("shape", [marked(shape) for shape in reductions.SHARED], **by_name)
@pytest.mark.slow
def test_statistics_of_shared_inputs_stream(shape):
    assert_within_dasks_peak(shape(6), True, get, OBSERVED, on_a_pool, accelerated, in_order)


@pytest.mark.parametrize("shape", shapes.HARD, **by_name)
def test_the_hard_shapes_stay_within_dasks_bytes(shape):
    assert_within_dasks_peak(shape(6), False, get, accelerated)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_random_expressions_stay_within_dasks_bytes(seed):
    assert_within_dasks_peak(reductions.expression(seed), seed % 4 > 0, get, accelerated)


@pytest.mark.parametrize("scheduler", [get, OBSERVED, on_a_pool])
@pytest.mark.parametrize("threads", [2, 4])
def test_statistics_hold_at_most_two_chunks_for_each_thread(scheduler, threads):
    # However the threads interleave, a chunk is loaded only when each live one is with a task that
    # has started, or with a thread that has yet to let go of its last task.
    graph, keys = shapes.graph_of(reductions.delayed_statistics(12), True)
    peak = live_bytes.peak(graph, keys, scheduler, num_workers=threads)
    assert peak.bytes <= 2 * threads * reductions.CHUNK


class Holder:
    def __init__(self, array):
        self.array = array


def misleading_statistics(wrap):
    """Three statistics of 60 chunks, under keys that make them look like slices of the chunks. Also
    gives how many chunks were alive at each load."""
    alive, counts = weakref.WeakSet(), []

    class Chunk:
        def __init__(self):
            self.value = wrap(np.ones((64, 64)))
            alive.add(self)
            counts.append(len(alive))

    graph = {("chunk", i): (Chunk,) for i in range(60)}
    for k in range(3):
        graph |= {("part", k, i): (f, ("chunk", i)) for i in range(60)}
        graph["total", k] = (sum, [("part", k, i) for i in range(60)])
    return graph, [("total", k) for k in range(3)], counts


@pytest.mark.parametrize("scheduler", [get, OBSERVED])
@pytest.mark.parametrize(
    "wrap",
    [np.asarray, np.ndarray.tobytes, np.ndarray.tolist, pd.DataFrame, scipy.sparse.csr_array,
     Holder, lambda array: {"part": (array, 1)}],
)  # fmt: skip
def test_get_learns_sizes_that_the_shape_hides(scheduler, wrap):
    graph, keys, counts = misleading_statistics(wrap)
    assert scheduler(graph, keys, num_workers=1) == (0, 0, 0)
    assert len(counts) == 60 and max(counts) <= 3


def test_callbacks_see_the_ready_tasks_of_a_new_plan():
    graph, keys, counts = misleading_statistics(np.asarray)
    expected, started = [], []

    def foresee(state):
        expected.extend(state["ready"][-1:])

    with Callback(
        start_state=lambda _, state: foresee(state),
        pretask=lambda key, *_: started.append(key),
        posttask=lambda key, result, _, state, thread: foresee(state),
    ):
        get(graph, keys, num_workers=1)
    assert started == expected and len(started) == len(graph) and max(counts) <= 3


@pytest.mark.parametrize("scheduler", [get, OBSERVED])
@pytest.mark.parametrize("size", [lambda: 1 / 0, lambda: -1, lambda: 2**63, lambda: "many"])
def test_a_result_that_misstates_its_size_does_no_harm(scheduler, size):
    asked = []

    class Odd:
        nbytes = property(lambda _: asked.append("nbytes") or size())

    class Proxy:
        __slots__ = ()

        def __getattr__(self, name):
            asked.append(f"the proxy's {name}")

    loop = []
    loop.append(loop)
    graph, keys, _ = misleading_statistics(lambda _: [Odd(), Odd(), Proxy(), loop])
    assert scheduler(graph, keys, num_workers=2) == (0, 0, 0)
    assert set(asked) == {"nbytes"}
