"""`order`, `toposort`, `cull` and `fuse`."""

import gc
import inspect
import operator
import os

import dask.optimization
import dask.order
import pytest
import redpoll.graph
from dask._task_spec import Task, TaskRef, convert_legacy_graph
from dask.utils import key_split
from graphs import f, graphs, inc, shapes
from helpers import python
from hypothesis import given
from hypothesis import strategies as st
from redpoll.graph import cull, fuse, get, order, toposort


def is_sorted(graph, keys):
    places = {key: place for place, key in enumerate(keys)}
    inputs = dask.core.get_deps(graph)[0]
    is_whole = len(keys) == len(graph) and set(keys) == set(graph)
    return is_whole and all(places[x] < places[key] for key in graph for x in inputs[key])


@pytest.mark.parametrize(
    "theirs", [dask.order.order, dask.core.toposort, dask.optimization.cull, dask.optimization.fuse]
)
def test_the_signatures_are_dasks(theirs):
    def shape(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default is p.empty) for p in parameters]

    assert shape(getattr(redpoll.graph, theirs.__name__)) == shape(theirs)


@given(graphs())
def test_orders_put_inputs_first_whatever_the_dicts_order(graph):
    places = order(graph)
    assert list(places.values()) == list(range(len(graph)))
    assert is_sorted(graph, list(places)) and is_sorted(graph, toposort(graph))
    assert order(dict(reversed(graph.items()))) == places == order(convert_legacy_graph(graph))


@given(graphs(), st.data())
def test_cull_gives_what_dask_gives(graph, data):
    keys = data.draw(st.lists(st.sampled_from(list(graph)), max_size=3))
    # Many more tasks have the needed ones looked up one by one.
    for whole in (graph, {**graph, **{("other", i): (f,) for i in range(3000)}}):
        (ours, inputs), (theirs, expected) = cull(whole, keys), dask.optimization.cull(whole, keys)
        assert ours == theirs and list(inputs) == list(ours)
        assert all(sorted(map(str, inputs[k])) == sorted(map(str, expected[k])) for k in ours)


@given(graphs(), st.sampled_from([1, 1.5, 2, 3, 10]), st.sampled_from([1, 2, 99]), st.booleans())
def test_fuse_gives_what_dask_gives(graph, ave_width, max_height, rename_keys):
    options = {"ave_width": ave_width, "max_height": max_height, "rename_keys": rename_keys}
    keys = list(graph)[-2:]
    fused = fuse(graph, keys, **options)
    assert fused == dask.optimization.fuse(graph, keys, **options)
    assert get(fused[0], keys) == get(graph, keys)


@pytest.mark.parametrize(
    "name",
    ["x", "x-1", "add-up-3f2a", "sum-abcdefab", "ae05086432ca935f6eba409a8ecd4896", "_(x)", "", "-",
     "<module.sub.Thing object at 0x1>", "('x-2', 1)", "größe-été-1", "7"],
)  # fmt: skip
def test_fused_tasks_are_named_as_by_dask(name):
    assert set(fuse({name: (f,), "z": (f, name)})[0]) == {"z", f"{key_split(name)}-z"}


@pytest.mark.parametrize("length", [2000, 200_000])
def test_no_depth_is_too_much(length):
    graph = {("x", 0): 0, **{("x", i + 1): (inc, ("x", i)) for i in range(length)}}
    last = ("x", length)
    fused, _ = fuse(graph, last)
    assert len(fused) == 1
    assert get(fused, last) == get(graph, last) == length
    assert get(cull(fused, last)[0], last, callbacks=[(None,) * 5]) == length
    assert list(order(graph)) == toposort(graph) == list(graph) == list(cull(graph, last)[0])
    assert list(order(fused)) == toposort(fused) == list(fuse(fused)[0]) == [last]


def test_many_literals_take_linear_time():
    # Quadratic time would be minutes, and the test's limit would end it.
    n = 200_000
    graph = {("data", i): f"{i}" for i in range(n)} | {
        ("t", i): (int, ("data", i)) for i in range(n)
    }
    assert get(graph, [("t", i) for i in range(n)]) == tuple(range(n))


def test_no_answer_depends_on_the_hash_seed():
    code = """
        from dask._task_spec import Task, TaskRef
        from redpoll.graph import cull, fuse, get, order, toposort
        graph = {"root": (max,), **{leaf: (max, "root") for leaf in "abc"}}
        print(order(graph), order({key: graph[key] for key in set(graph)}), toposort(graph))
        nodes = {key: Task(key, print, key, end="") for key in "abcdefgh"}
        nodes["all"] = Task("all", print, *map(TaskRef, "abcdefgh"))
        nodes = dict(reversed(nodes.items()))
        print(order(nodes), toposort(nodes), cull(nodes, "all")[1])
        get(nodes, "all", num_workers=1)
        print(list(fuse({"a" * 99: (max,), "b" * 99: (max, "a" * 99)})[0]))
    """
    assert len({python(code, env={**os.environ, "PYTHONHASHSEED": seed}) for seed in "123"}) == 1


def test_lists_of_keys_get_distinct_places():
    graph = {"a": (f,), "b": (f,), "x": ["a", "b"], "y": ["a", "b"], "z": ["a", "b"]}
    places = order(graph)
    assert sorted(places.values()) == [0, 1, 2, 3, 4] and {places["a"], places["b"]} == {0, 1}
    assert [stats.critical_path for stats in order(graph, return_stats=True).values()] == [
        1,
        1,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(
    "argument", [("a", 2), {"a"}, {"k": "a"}, [("a", ["a"])], {"k": TaskRef("a")}]
)
def test_culling_and_fusing_change_no_answer(argument):
    graph = {"a": 1, "b": (str, argument), (1, 2): "a key that fusing must not make"}
    answer = dask.get(graph, "b")
    assert (
        get(graph, "b") == get(cull(graph, "b")[0], "b") == get(fuse(graph, "b")[0], "b") == answer
    )


@pytest.mark.parametrize("function", [order, toposort, fuse, lambda graph: get(graph, "a")])
def test_a_cycle_is_named(function):
    with pytest.raises(RuntimeError, match=r": a->c->a$"):
        function({"a": (f, "b", "c"), "b": (f,), "c": (f, "a")})
    ring = {"a": (f, 1.5)} | {i + 0.5: (f, (i + 1) % 9999 + 0.5) for i in range(9999)}
    with pytest.raises(RuntimeError, match=r"\.\.\. \(9999 tasks in all\)$"):
        function(ring)


def test_keys_may_be_of_mixed_types():
    graph = {"a": (f,), ("a", 0): (inc, "a"), ("a", "x"): (inc, ("a", 0)), 7: (inc, ("a", "x"))}
    assert list(order(graph)) == toposort(graph) == list(graph)
    assert get(graph, 7) == get(fuse(graph, 7)[0], 7) == get(cull(graph, 7)[0], 7) == 3
    odd = {key: Task(key, f) for key in (None, b"x", 2**70, "\ud800", frozenset("ab"), ())}
    odd["all"] = Task("all", lambda *all: len(all), *map(TaskRef, odd))
    assert get(odd, "all") == order(odd)["all"] == 6


@pytest.mark.parametrize(
    "function", [order, toposort, fuse, lambda g: get(g, "a"), lambda g: cull(g, "a")]
)
def test_a_list_that_contains_itself_is_refused(function):
    loop = [1, [2, []]]
    loop[1][1].append((f, loop))
    with pytest.raises(ValueError, match="contains itself"):
        function({"a": (f, [[loop]])})
    assert gc.isenabled()


def test_toposort_follows_given_dependencies():
    assert toposort({"a": 1, "b": 2}, {"a": {"b", "c"}, "b": ["c"], "c": []}) == ["c", "b", "a"]


def test_a_renamed_task_takes_no_other_tasks_key():
    graph = {"a": 1, "b": (inc, "a"), "a-b": 10, "c": (operator.add, "b", "a-b")}
    assert get(fuse(graph, "c")[0], "c") == 12
    assert set(fuse(graph, ["b", "a-b"], rename_keys=tuple)[0]) == {"b", ("a", "b"), "a-b", "c"}


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("shape", shapes.HARD, ids=lambda shape: shape.__name__)
def test_the_hard_shapes_keep_no_more_alive_than_in_dasks_order(shape, optimized):
    for size in (5, 12):
        graph, _ = shapes.graph_of(shape(size), optimized)
        ours, theirs = (shapes.planned_peak(graph, o(graph)) for o in (order, dask.order.order))
        assert ours <= theirs


def test_plain_graphs_need_no_dask():
    code = """
        import sys
        sys.modules["dask"] = None
        import redpoll
        from redpoll.graph import cull, fuse, get, order, toposort
        graph = {"a": -1, "b": (abs, "a"), "c": (sum, ["b", 2]), "d": (print, "unused")}
        small = fuse(cull(graph, "c")[0], "c")[0]
        print(get(small, "c"), get(graph, ["c"], cache={}), order(small), toposort(small))
    """
    assert python(code) == "3 (3,) {'a-b-c': 0, 'c': 1} ['a-b-c', 'c']\n"
