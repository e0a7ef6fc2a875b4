"""Replaces Dask's scheduler and graph algorithms with Redpoll's."""

import contextlib
import importlib
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from redpoll import _native
from redpoll.graph._algorithms import cull, fuse, order, toposort
from redpoll.graph._bags import needed_as_lists
from redpoll.graph._dask import as_dict, parameters
from redpoll.graph._get import get

# The releases of Dask, as year and month, whose functions the replacements are known to match.
_OLDEST, _NEWEST = (2025, 5), (2026, 11)


def cull_nodes(dsk: Mapping[Any, Any], keys: Iterable[Any]) -> dict[Any, Any]:
    if not isinstance(keys, list | set | tuple):
        raise TypeError(f"keys must be a list, a set or a tuple, not {type(keys).__name__}")
    return _native.cull_nodes(as_dict(dsk), keys if isinstance(keys, set) else set(keys))


def fuse_nodes(dsk: Mapping[Any, Any], keys: Iterable[Any]) -> dict[Any, Any]:
    from dask._task_spec import Alias, Task

    def join(nodes: list[Any], key: Any) -> Any:
        return Task.fuse(*nodes, key=key)

    graph = as_dict(dsk)
    return _native.fuse_nodes(graph, [*keys, *needed_as_lists(graph)], join, Alias)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "dask.order.order": order,
    "dask.core.toposort": toposort,
    "dask.optimization.cull": cull,
    "dask.optimization.fuse": fuse,
    "dask._task_spec.cull": cull_nodes,
    "dask._task_spec.fuse_linear_task_spec": fuse_nodes,
}


def accelerate_dask() -> contextlib.AbstractContextManager[None]:
    """Makes `get` Dask's default scheduler, and has Dask order, cull and fuse with Redpoll.

    The change takes effect at once. If you use the call in a `with`, the change is undone at the
    block's end. A `distributed` client stays the default while it is open. On a release of Dask
    that Redpoll does not know, the call warns and sets only the scheduler.
    """
    import dask

    undo: contextlib.ExitStack = contextlib.ExitStack()
    if dask.config.get("scheduler", None) not in ("dask.distributed", "distributed"):
        undo.enter_context(dask.config.set(scheduler=get))
    theirs = {name: _find(name) for name in _REPLACEMENTS}
    if reason := _incompatibility(dask.__version__, theirs):
        message = f"{reason}, so its graph algorithms are left alone; only the scheduler is set"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    else:
        pairs = [(theirs[name], ours) for name, ours in _REPLACEMENTS.items()]
        rebind(pairs)
        undo.callback(rebind, [(ours, original) for original, ours in pairs])
    return undo  # type: ignore[return-value]


def _find(name: str) -> Any:
    module, _, function = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError):
        return None


def _incompatibility(version: str, theirs: dict[str, Any]) -> str | None:
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= _NEWEST:
        return f"this Redpoll does not know the internals of Dask {version}"
    for name, ours in _REPLACEMENTS.items():
        if parameters(theirs[name]) != parameters(ours):
            return f"{name} is not what Redpoll expects of Dask {version}"
    return None


def rebind(pairs: list[tuple[Any, Any]]) -> None:
    """Replaces the first of each pair with the second, under any name that Dask has for it."""
    new = {id(old): new for old, new in pairs}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "dask" and module is not None:
            names = vars(module)
            names.update({key: new[id(old)] for key, old in list(names.items()) if id(old) in new})
