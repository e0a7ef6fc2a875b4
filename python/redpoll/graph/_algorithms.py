"""Graph algorithms, with Dask's signatures."""

import bisect
import enum
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, overload

from redpoll import _checks, _native
from redpoll.graph._dask import as_dict, setting
from redpoll.graph._keys import flat

Graph = Mapping[Any, Any]
Dependencies = Mapping[Any, Iterable[Any]]


class Order(NamedTuple):
    priority: int
    critical_path: int
    """Which of the tasks that nothing reads is the next to come, from 1."""


class _Unset(enum.Enum):
    CONFIG = enum.auto()


_CONFIG = _Unset.CONFIG


@overload
def order(
    dsk: Graph, dependencies: Dependencies | None = None, *, return_stats: Literal[False] = False
) -> dict[Any, int]: ...
@overload
def order(
    dsk: Graph, dependencies: Dependencies | None = None, *, return_stats: Literal[True]
) -> dict[Any, Order]: ...
def order(
    dsk: Graph, dependencies: Dependencies | None = None, *, return_stats: bool = False
) -> dict[Any, int] | dict[Any, Order]:
    """Returns each key's index, from 0, in an order of execution that keeps few bytes in memory.

    Redpoll guesses which results are large from the graph's shape and the names of its keys. As in
    Dask, `dependencies` is not used.

    With `return_stats`, each key gets a named tuple of `priority`, which is that index, and
    `critical_path`. The latter says which of the tasks that nothing reads comes next, counted from
    1.

    Raises:
        RuntimeError: The graph has a cycle.
    """
    indices, finals = _native.order(as_dict(dsk))
    if return_stats:
        return {
            key: Order(index, 1 + bisect.bisect_left(finals, index))
            for key, index in indices.items()
        }
    return indices


def toposort(dsk: Graph, dependencies: Dependencies | None = None) -> list[Any]:
    """Returns the graph's keys, so that each key comes after the keys that its task reads.

    If you give `dependencies`, each key comes after the keys listed for it there instead.

    Raises:
        RuntimeError: The graph has a cycle.
    """
    return _native.toposort(as_dict(dsk), dependencies)


def cull(dsk: Graph, keys: Any) -> tuple[dict[Any, Any], dict[Any, list[Any]]]:
    """Returns the part of the graph that `keys` need, and the keys that each task there mentions.

    Raises:
        KeyError: One of `keys` is not in the graph.
    """
    return _native.cull(as_dict(dsk), _listed(keys))


def fuse(
    dsk: Graph,
    keys: Any = None,
    dependencies: Dependencies | None = None,
    ave_width: float | _Unset = _CONFIG,
    max_width: float | _Unset | None = _CONFIG,
    max_height: float | _Unset | None = _CONFIG,
    max_depth_new_edges: float | _Unset | None = _CONFIG,
    rename_keys: bool | Callable[[list[Any]], Any] | _Unset = _CONFIG,
) -> tuple[Any, Any]:
    """Merges each tuple task that has only one reader into that reader.

    Returns the new graph, and each task's inputs. Options that you leave out come from Dask's
    `optimization.fuse` settings, if Dask is imported. If fusing is off, `dsk` and `dependencies`
    are returned unchanged. `dependencies` has no other use.

    Args:
        keys: The keys that must stay in the graph. Tasks that nothing reads always stay.
        ave_width: The most tasks for each level of a merged tree. With 1, only chains are merged.
        max_width: The most leaves of a merged tree; by default 1.5 + w ln(w + 1), where w is
            `ave_width`.
        max_height: The most levels of a merged tree.
        max_depth_new_edges: From this many levels on, nothing is merged into a task that adds an
            input from outside the tree; by default 1.5 w.
        rename_keys: Whether a merged task is named after its parts, or a function that names it
            from their keys. The task's old key stays, as an alias.

    Raises:
        RuntimeError: The graph has a cycle.
    """
    width = _or_setting(ave_width, "ave-width", 1)
    height = _or_setting(max_height, "max-height", math.inf)
    if setting("optimization.fuse.active") is False or not width or not height:
        return dsk, dependencies
    width = _checks.number("ave_width", width)
    leaves = _or_setting(max_width, "max-width", None)
    depth = _or_setting(max_depth_new_edges, "max-depth-new-edges", None)
    limits = (
        width,
        1.5 + width * math.log(width + 1)
        if leaves is None
        else _checks.number("max_width", leaves),
        _checks.number("max_height", height),
        1.5 * width if depth is None else _checks.number("max_depth_new_edges", depth),
    )
    rename = _or_setting(rename_keys, "rename-keys", True)
    if not isinstance(rename, bool) and not callable(rename):
        raise TypeError(f"rename_keys must be a boolean or callable, not {rename!r}")
    return _native.fuse(as_dict(dsk), [] if keys is None else _listed(keys), limits, rename)


def _or_setting(given: object, name: str, default: object) -> Any:
    return setting(f"optimization.fuse.{name}", default) if given is _CONFIG else given


def _listed(keys: Any) -> list[Any]:
    return flat(list(keys) if isinstance(keys, set) else keys)
