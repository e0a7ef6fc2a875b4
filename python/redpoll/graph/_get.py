"""`get`: reads its options, and hands the graph to the scheduler."""

import contextlib
import contextvars
import sys
from collections.abc import Iterable, MutableMapping
from typing import Any

from redpoll import _checks, _native
from redpoll.graph._dask import as_dict, setting
from redpoll.graph._keys import flat, nested
from redpoll.graph._observed import compute
from redpoll.graph._threads import ThreadGroup


def get(
    dsk: Any,
    keys: Any,
    cache: MutableMapping[Any, Any] | None = None,
    num_workers: int | None = None,
    pool: Any = None,
    *,
    callbacks: Iterable[Any] | None = None,
    rerun_exceptions_locally: bool | None = None,
    **ignored: Any,
) -> Any:
    """Computes `keys` on threads, and returns their results.

    Every other result is freed after its last use. Options that you leave out come from Dask's
    config, if Dask is imported.

    If a task raises an exception, the call raises that same exception. After that, or after Ctrl-C,
    no more tasks start, and the call does not wait for running tasks.

    Args:
        dsk: A mapping of keys to tasks, or one of Dask's expressions.
        keys: A key, or nested lists of keys. For lists, the results come in nested tuples.
        cache: The mapping in which results are kept. Tasks may also read what it holds under other
            keys.
        num_workers: How many tasks run at once; by default one for each core.
        pool: An `Executor` or a `multiprocessing` pool that runs the tasks.
        callbacks: Tuples of `start`, `start_state`, `pretask`, `posttask` and `finish`, to use in
            place of the active `dask.callbacks.Callback` objects.
        rerun_exceptions_locally: Runs a task that failed again on this thread, for a debugger.

    Raises:
        KeyError: One of `keys` is not in the graph.
        ValueError: A task reads a key that is not in the graph.
        RuntimeError: The graph has a cycle.
    """
    graph, outputs = as_dict(dsk), flat(keys)
    cache = setting("cache") if cache is None else cache
    pool = pool or setting("pool")
    threads = num_workers or setting("num_workers") or _native.cores()
    threads = _checks.count("num_workers", threads, least=1)
    rerun = rerun_exceptions_locally
    rerun = bool(setting("rerun_exceptions_locally") if rerun is None else rerun)

    with _callbacks_to_call(callbacks) as to_call, ThreadGroup() as group:
        hooks = [getattr(callback, "_callback", callback) for callback in to_call]
        if hooks or rerun or cache is not None or pool is not None:
            results = compute(graph, outputs, cache, threads, pool, hooks, rerun, group)
        else:
            results = _native.get(graph, outputs, threads, contextvars.copy_context(), group)
    return nested(keys, iter(results))


def _callbacks_to_call(
    callbacks: Iterable[Any] | None,
) -> contextlib.AbstractContextManager[Iterable[Any]]:
    """Dask's active callbacks are deactivated meanwhile, so that nested calls don't use them."""
    dask = sys.modules.get("dask.callbacks")
    if callbacks is None and dask is not None and dask.Callback.active:
        return dask.local_callbacks()  # type: ignore[no-any-return]
    return contextlib.nullcontext(callbacks or ())
