"""Reads Dask's classes, settings and graphs, without ever being the first to import Dask."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple


class Classes(NamedTuple):
    """Dask's classes. Rust compiles exactly `tasks`, `alias` and `data`, and calls other nodes."""

    node: type
    reference: type
    tasks: tuple[type, ...] = ()
    alias: type | None = None
    data: type | None = None
    subgraph: object = None


_SLOTS = {
    "GraphNode": ("key", "_dependencies"),
    "Task": ("func", "args", "kwargs", "_data_producer", "_token", "_is_coro", "_repr"),
    "Alias": ("target",),
    "DataNode": ("value", "typ"),
}


def classes() -> Classes | None:
    spec: Any = sys.modules.get("dask._task_spec")
    if not hasattr(spec, "GraphNode"):
        return None
    if any(getattr(getattr(spec, name, None), "__slots__", ()) != s for name, s in _SLOTS.items()):
        return Classes(spec.GraphNode, spec.TaskRef)
    tasks = [vars(spec).get(name) for name in ("Task", "List", "Tuple", "Set", "Dict")]
    plain = tuple(task for task in tasks if task and task.__call__ is spec.Task.__call__)
    subgraph = vars(spec).get("_execute_subgraph")
    if parameters(subgraph) != ("inner_dsk", "outkey", "inkeys"):
        subgraph = None
    return Classes(spec.GraphNode, spec.TaskRef, plain, spec.Alias, spec.DataNode, subgraph)


def parameters(function: Any) -> tuple[str, ...] | None:
    code = getattr(function, "__code__", None)
    return code and code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def setting(name: str, default: Any = None) -> Any:
    config = sys.modules.get("dask.config")
    return default if config is None else config.get(name, default)


def as_dict(graph: Any) -> dict[Any, Any]:
    if type(graph) is dict:
        return graph
    if not isinstance(graph, Mapping):
        if not hasattr(graph, "__dask_graph__"):
            raise TypeError(f"a graph is a mapping of keys to tasks, not {type(graph).__name__}")
        return as_dict(graph.__dask_graph__())
    # A HighLevelGraph looks each key up in each of its layers.
    return dict(graph.to_dict() if hasattr(graph, "layers") else graph)  # type: ignore[attr-defined]


def as_nodes(graph: dict[Any, Any], keys: set[Any]) -> dict[Any, Any]:
    """A copy of `graph` as Dask's callbacks expect it."""
    spec = sys.modules.get("dask._task_spec")
    try:
        return dict(graph if spec is None else spec.convert_legacy_graph(graph, keys))
    except RecursionError:
        return dict(graph)
