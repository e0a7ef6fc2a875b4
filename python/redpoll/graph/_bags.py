"""Finds the tasks of a bag that must not be fused into their reader.

After fusing, Dask turns the lists inside each fused task into iterators. An iterator that is then
read twice, or passed on through an alias, is empty the second time.
"""

import sys
from typing import Any


def needed_as_lists(graph: dict[Any, Any]) -> list[Any]:
    reify = getattr(sys.modules.get("dask.bag.core"), "reify", None)
    if reify is None:
        return []
    from dask._task_spec import Task

    functions = ((key, getattr(node, "func", None)) for key, node in graph.items())
    lists = {key for key, function in functions if function is reify or function is list}
    return [
        key
        for reader in (graph.values() if lists else ())
        if len(reader.dependencies) == 1 and (key := next(iter(reader.dependencies))) in lists
        if type(reader) is not Task or _mentions(reader) > 1
    ]


def _mentions(argument: Any) -> int:
    from dask._task_spec import Alias, Task, TaskRef

    if isinstance(argument, Task):
        return sum(map(_mentions, (*argument.args, *argument.kwargs.values())))
    return isinstance(argument, TaskRef | Alias)
