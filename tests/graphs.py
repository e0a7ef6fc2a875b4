"""Graphs for the tests."""

import runpy
from types import SimpleNamespace

from helpers import ROOT
from hypothesis import strategies as st

shapes, reductions, live_bytes = (
    SimpleNamespace(**runpy.run_path(ROOT / f"benchmarks/{name}.py"))
    for name in ("shapes", "reductions", "live_bytes")
)


def f(*arguments):
    return 0


def inc(x):
    return x + 1


def digest(*arguments):
    return hash(repr(arguments))


@st.composite
def graphs(draw):
    """Old-style graphs with literals, aliases, lists and nested tasks, mostly trees."""
    graph, unread = {}, []
    for i in range(draw(st.integers(1, 30))):
        inputs = [unread.pop() for _ in range(draw(st.integers(0, min(len(unread), 3))))]
        if graph and draw(st.integers(0, 3)) == 0:
            inputs.append(draw(st.sampled_from(list(graph))))
        forms = [(digest, *inputs, -i), (digest, inputs), (digest, (digest, *inputs), None)]
        forms += [inputs[0]] if len(inputs) == 1 else [inputs] if inputs else [-i]
        key = draw(st.sampled_from([f"k{i}", (f"step-{i}", 0), ("block", i)]))
        graph[key] = draw(st.sampled_from(forms))
        unread.append(key)
    return graph
