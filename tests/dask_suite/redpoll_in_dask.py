"""A pytest plugin that has Dask's own tests call Redpoll's functions, and counts the calls."""

import collections
import functools
import json
import os
import sys
from pathlib import Path

import pytest

# Dask's tests would start clusters, which look for this machine's public address.
sys.modules["distributed"] = None

# By test file, then by function.
calls = collections.defaultdict(collections.Counter)
current = None


def counted(name, function):
    @functools.wraps(function)
    def call(*arguments, **options):
        calls[current][name] += 1
        return function(*arguments, **options)

    return call


def pytest_configure():
    import dask.base
    from redpoll.graph import _accelerate, get

    def get_sync(dsk, keys, **options):
        return get(dsk, keys, **{**options, "num_workers": 1})

    ours = {**_accelerate._REPLACEMENTS, "dask.threaded.get": get, "dask.local.get_sync": get_sync}
    pairs = {_accelerate._find(name): counted(name, function) for name, function in ours.items()}
    for original, replacement in pairs.items():
        # Some tests pickle them.
        replacement.__module__, replacement.__qualname__ = original.__module__, original.__name__
    _accelerate.rebind(list(pairs.items()))
    schedulers = dask.base.named_schedulers
    schedulers.update({name: pairs.get(get, get) for name, get in schedulers.items()})
    from dask.array import Array
    from dask.bag import Bag, Item
    from dask.dataframe.dask_expr import FrameBase
    from dask.delayed import Delayed

    # These were set at import. Bags would start a pool of processes for each computation.
    for collection in (Array, Bag, Item, FrameBase, Delayed):
        collection.__dask_scheduler__ = staticmethod(schedulers["threads"])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    global current
    current = item.nodeid.partition("::")[0]


def pytest_sessionfinish():
    Path(os.environ.get("CALLS", os.devnull)).write_text(json.dumps(calls))
