"""The scheduler, with and without callbacks, and in Dask's place."""

import collections
import contextvars
import gc
import io
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask._task_spec import Alias, DataNode, Dict, List, Task, TaskRef, convert_legacy_graph
from dask.callbacks import Callback
from dask.diagnostics import CacheProfiler, Profiler, ProgressBar
from graphs import f, graphs, inc, shapes
from helpers import python, started, wait_until, write
from hypothesis import given
from hypothesis import strategies as st
from redpoll import graph as ours
from redpoll.graph import accelerate_dask

Point = collections.namedtuple("Point", "x y")


@pytest.fixture(params=["plain", "observed"])
def get(request):
    options = {"callbacks": [(None,) * 5]} if request.param == "observed" else {}
    return lambda *arguments, **more: ours.get(*arguments, **options, **more)


@given(graphs(), st.integers(1, 4))
def test_random_graphs_give_dasks_answers(graph, threads):
    keys = [list(graph)[::3], list(graph)[-1]]
    for form in (graph, convert_legacy_graph(graph)):
        for options in ({}, {"cache": {}}):
            assert ours.get(form, keys, num_workers=threads, **options) == dask.get(graph, keys)


def test_every_kind_of_node_gives_dasks_answer(get):
    class Doubled(Task):
        def __call__(self, values=()):
            return 2 * super().__call__(values)

    a = TaskRef("a")
    graph = {
        "a": DataNode("a", 3),
        "alias": Alias("alias", "a"),
        "keywords": Task("keywords", dict, text="a", ref=a, inner=Task(None, inc, a), raw=[a]),
        "containers": Task("containers", repr, List(a, Dict(x=a))),
        "own": Doubled("own", inc, a),
        "fused": Task.fuse(Task("i", inc, a), Task("j", max, TaskRef("i"), a), key="fused"),
        "mixed": (repr, [Task(None, inc, a), Point("a", (inc, "a")), Point(1, 2), {"a"}, ()]),
        "dict": {"a": "a"},
        "none": None,
    }
    assert get(graph, list(graph)) == dask.get(graph, list(graph))
    assert get(graph, []) == () and get({}, [[]]) == ((),)


def test_what_is_missing_is_named(get):
    graph = {("a", 0): Task(("a", 0), f, TaskRef("gone")), "b": (f,)}
    with pytest.raises(KeyError, match=r"\('a', 1\)"):
        get(graph, ["b", ("a", 1)])
    with pytest.raises(ValueError, match=r"Missing dependency 'gone': the task \('a', 0\)"):
        get(graph, ("a", 0))
    assert get(graph, "b", some_other_schedulers_option=1) == 0
    with pytest.raises(TypeError, match="a graph is a mapping"):
        get([1], 0)
    with pytest.raises(ValueError, match="num_workers"):
        get(graph, "b", num_workers=-1)


@pytest.mark.parametrize("kind", [ValueError, StopIteration, SystemExit, KeyboardInterrupt])
def test_a_nested_tasks_exception_arrives_as_it_is(get, kind):
    error, reached = kind("the cause"), []

    def fail():
        raise error

    for task in [
        (reached.append, [1, (fail,), 2]),
        Task("a", reached.append, List(Task(None, fail))),
    ]:
        with pytest.raises(kind) as raised:
            get({"a": task, "b": (reached.append, "a")}, "b")
        assert raised.value is error and not reached
        assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"


def test_a_failure_waits_for_no_task_and_starts_none(get):
    running, release, late = threading.Event(), threading.Event(), []
    graph = {
        "slow": (lambda: running.set() or release.wait(),),
        "bad": (lambda: running.wait() / 0,),
        "late": (late.append, "slow"),
    }
    with pytest.raises(ZeroDivisionError):
        get(graph, ["late", "bad"], num_workers=2)
    release.set()
    wait_until(lambda: not ours._threads._busy)
    assert not late


def test_results_are_freed_after_their_last_use(get):
    class Block:
        pass

    alive, counts = weakref.WeakSet(), []

    def load():
        alive.add(block := Block())
        counts.append(len(alive))
        time.sleep(0.0005)
        return block

    graph = {("load", i): (load,) for i in range(200)} | {
        ("sum", i): (f, ("load", i)) for i in range(200)
    }
    gc.disable()
    try:
        get(graph, [("sum", i) for i in range(200)], num_workers=2)
        assert max(counts) <= 2 and not alive
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", shapes.HARD, ids=lambda shape: shape.__name__)
def test_one_thread_holds_no_more_than_dasks(shape):
    graph, keys = shapes.graph_of(shape(9), optimized=True)
    assert shapes.real_peak(graph, keys, ours.get, 1) <= shapes.real_peak(graph, keys, dask.get, 1)


@pytest.mark.parametrize("threads", [2, 7])
def test_as_many_tasks_run_at_once_as_there_are_threads(get, threads):
    # Many quick tasks come first, and all results feed one sum.
    barrier, seen = threading.Barrier(threads, timeout=30), set()
    graph = {("quick", 0): 0} | {("quick", i + 1): (inc, ("quick", i)) for i in range(500)}
    meet = (lambda _: seen.add(threading.get_ident()) or barrier.wait(), ("quick", 500))
    graph |= {("meet", i): meet for i in range(3 * threads)}
    graph |= {
        ("sum", i): (max, ("meet", i), ("sum", i - 1) if i else 0) for i in range(3 * threads)
    }
    with dask.config.set(num_workers=threads):
        assert get(graph, ("sum", 3 * threads - 1)) == threads - 1
    assert len(seen) == threads and threading.get_ident() not in seen


def test_each_task_gets_a_copy_of_the_context(get):
    variable = contextvars.ContextVar("variable")
    variable.set("the caller's")
    graph = {"set": (variable.set, "a task's"), "get": (lambda _: variable.get(), "set")}
    assert get(graph, "get", num_workers=1) == variable.get() == "the caller's"


def test_a_task_may_compute(get):
    def fibonacci(n):
        graph = {"a": (fibonacci, n - 1), "b": (fibonacci, n - 2), "c": (sum, ["a", "b"])}
        return n if n < 2 else get(graph, "c", num_workers=1)

    assert fibonacci(8) == 21


@pytest.mark.parametrize("options", ["", "cache={}"])
@pytest.mark.parametrize("task", ["(release.wait,)", "(sum, range(10**5))"])
@pytest.mark.slow
def test_ctrl_c_returns_at_once(task, options):
    write(
        "script.py",
        f"""
        import threading, redpoll
        release = threading.Event()
        graph = {{("t", i): (id, ["go", {task}]) for i in range(200_000)}}
        graph["go"] = (print, "running")
        try:
            redpoll.graph.get(graph, list(graph), {options})
        except KeyboardInterrupt:
            print("stopped")
        release.set()
    """,
    )
    with started([sys.executable, "-u", "script.py"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=20)[0] == "stopped\n" and process.returncode == 0


def test_a_second_ctrl_c_does_not_wait_for_a_task():
    write(
        "script.py",
        """
        import atexit, redpoll
        atexit.register(print, "leaving")

        def spin():
            print("running")
            while True:
                pass

        redpoll.graph.get({"a": (spin,)}, "a")
    """,
    )
    with started([sys.executable, "-u", "script.py"], stdout=subprocess.PIPE, text=True) as process:
        for line in ("running\n", "leaving\n"):
            assert process.stdout.readline() == line
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
        assert process.wait(20) == -signal.SIGINT


@pytest.mark.parametrize("options", ["", "cache={}"])
def test_computations_that_nobody_waits_for_do_not_hold_up_the_exit(options):
    code = f"""
        import threading, time, redpoll
        running = threading.Semaphore(0)

        def long():
            graph = {{str(i): (lambda: running.release() or time.sleep(0.1),) for i in range(9999)}}
            redpoll.graph.get(graph, list(graph), {options})

        try:
            graph = {{"long": (long,), "bad": (lambda: running.acquire() / 0,)}}
            redpoll.graph.get(graph, list(graph), num_workers=2, {options})
        except ZeroDivisionError:
            threading.Thread(target=long, daemon=True).start()
            time.sleep(0.3)
    """
    assert python(code, timeout=30) == ""


def test_threads_are_used_again_but_not_by_a_fork():
    printed = python(
        """
        import os, threading, time, redpoll
        def thread():
            time.sleep(0.02)
            return redpoll.graph.get({"a": (threading.current_thread,)}, "a")
        print(len({thread() for _ in range(20)}) < 10, flush=True)
        if not os.fork():
            print(thread().name)
        else:
            os.wait()
    """,
        env={**os.environ, "PYTHONWARNINGS": "ignore"},
    )
    assert printed == "True\nredpoll-graph\n"


def test_a_cache_gives_inputs_and_keeps_outputs():
    cache = {"given": 0, "b": "stale"}
    graph = {"a": (inc, "given"), "b": (inc, "a"), "c": (lambda _: sorted(cache), "b")}
    assert ours.get(graph, ["b", "c", "given"], cache) == (2, ["b", "given"], 0)
    assert cache == {"given": 0, "b": 2, "c": ["b", "given"]}


def test_a_pool_runs_the_tasks():
    graph = {"a": (lambda: threading.current_thread().name,), "b": (lambda: 1 / 0,)}
    with ThreadPoolExecutor(1, "mine") as pool, dask.config.set(pool=pool):
        assert ours.get(graph, "a") == "mine_0"
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert ours.get(graph, "a", pool=pool) == "MainThread"
        with pytest.raises(ZeroDivisionError):
            ours.get(graph, "b", pool=pool)


def test_a_failed_task_can_be_run_again_on_the_calling_thread():
    graph = {"a": (lambda: {}[threading.current_thread().name],)}
    with pytest.raises(KeyError, match="MainThread"):
        ours.get(graph, "a", rerun_exceptions_locally=True)


@given(graphs())
def test_callbacks_see_the_state_that_dask_shows(graph):
    def watch(get):
        seen = []

        def copy(state):
            seen.append({name: dict(x) if name == "cache" else len(x) for name, x in state.items()})
            seen.append(threading.get_ident())

        with Callback(
            start_state=lambda _, state: copy(state), finish=lambda _, state, failed: copy(state)
        ):
            get(graph, list(graph)[-1], num_workers=2)
        return seen

    assert watch(ours.get) == watch(dask.threaded.get)


def collections_and_answers():
    x, frame = np.arange(400.0).reshape(20, 20), pd.DataFrame({"k": [1, 2] * 10, "v": range(20)})
    array = da.from_array(x, chunks=7)
    return [
        (((array @ array.T)[3:, ::2] - array.mean()).sum(), ((x @ x.T)[3:, ::2] - x.mean()).sum()),
        (db.range(100, 7).map(inc).filter(lambda n: n % 2).sum(), 2500),
        ((dd.from_pandas(frame, 3) + 1).groupby("k").v.sum().max(), 110),
        (dask.delayed(sum)([dask.delayed(inc)(i) for i in range(10)]), 55),
    ]


def test_collections_compute_under_bars_and_profilers():
    for collection, answer in collections_and_answers():
        assert collection.compute(scheduler=ours.get) == pytest.approx(answer)
        bar = io.StringIO()
        with ProgressBar(out=bar, dt=0.001), Profiler() as times, CacheProfiler() as sizes:
            assert collection.compute(scheduler=ours.get) == pytest.approx(answer)
        assert "100% Completed" in bar.getvalue() and len(times.results) == len(sizes.results) > 2


def thread_name():
    return dask.delayed(lambda: threading.current_thread().name)().compute()


def test_accelerating_is_undone_at_the_blocks_end():
    import dask.array.optimization as arrays

    def functions():
        return dask.order.order, dask.local.order, dask.blockwise.fuse, arrays.fuse_linear_task_spec

    before = functions()
    with accelerate_dask():
        with accelerate_dask():
            assert all(function.__module__.startswith("redpoll") for function in functions())
        assert thread_name() == "redpoll-graph" and dask.order.order is ours.order
        for collection, answer in collections_and_answers():
            assert collection.compute() == pytest.approx(answer)
            assert collection.compute(scheduler="sync") == pytest.approx(answer)
    assert functions() == before and thread_name() != "redpoll-graph"


def test_fusing_leaves_a_bag_no_iterator_that_is_read_twice():
    some = db.from_sequence(range(6), npartitions=2).map(abs)
    joined, doubled = db.concat([some, db.range(6, 2).map(abs)]), some.map(max, some)
    with accelerate_dask():
        assert dask.compute(joined.sum(), joined.count()) == (30, 12)
        assert doubled.product(doubled).count().compute() == 36


def test_a_plain_call_lasts_and_reaches_modules_imported_later():
    printed = python("""
        import gc, redpoll
        redpoll.graph.accelerate_dask()
        gc.collect()
        import dask.bag
        print(dask.base.get_scheduler() is redpoll.graph.get, dask.bag.core.cull.__module__)
    """)
    assert printed == "True redpoll.graph._accelerate\n"


def test_a_cluster_stays_the_default():
    with dask.config.set(scheduler="dask.distributed"), accelerate_dask():
        assert dask.config.get("scheduler") == "dask.distributed"


@pytest.mark.parametrize(
    ("name", "value"), [("dask.__version__", "2099.1.0"), ("dask._task_spec.cull", lambda graph: 0)]
)
def test_an_unknown_dask_is_left_alone(monkeypatch, name, value):
    monkeypatch.setattr(name, value)
    before = dask.order.order
    with pytest.warns(RuntimeWarning, match="left alone"):
        undo = accelerate_dask()
    with undo:
        assert dask.order.order is before and dask.base.get_scheduler() is ours.get


def test_nodes_of_an_unknown_layout_are_called():
    printed = python("""
        import dask.array as da, redpoll
        from dask._task_spec import Task
        Task.__slots__ += ("something_new",)
        call, calls = Task.__call__, []
        Task.__call__ = lambda *arguments: calls.append(1) or call(*arguments)
        print((da.ones(8, chunks=2) + 1).sum().compute(scheduler=redpoll.graph.get), bool(calls))
    """)
    assert printed == "16.0 True\n"


def test_short_computations_in_a_row_share_their_threads():
    code = """
        import threading, redpoll.graph
        graph = {i: (int, "1") for i in range(10)} | {"x": (sum, list(range(10)))}
        assert all(redpoll.graph.get(graph, "x", num_workers=2) == 10 for _ in range(5000))
        print(threading.active_count())
    """
    assert int(python(code)) <= 3
