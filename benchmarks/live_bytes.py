"""Counts the bytes of the results that exist while a real scheduler runs a graph."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from dask._task_spec import DataNode, Task, TaskRef, convert_legacy_graph


class Peak(NamedTuple):
    bytes: int
    chunk: int
    """The largest single result."""

    @property
    def allowed(self) -> float:
        """The most that Redpoll may hold, if this is Dask's peak."""
        return 1.25 * self.bytes + 2 * self.chunk


def buffers(value: Any) -> Iterator[tuple[Any, int]]:
    """The objects that own the memory of `value`, and their sizes. A view gives what it views."""
    if isinstance(value, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        yield value, value.nbytes
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from buffers(part)
    elif hasattr(value, "memory_usage"):
        yield value, int(np.sum(value.memory_usage()))


class _Counter:
    def __init__(self) -> None:
        self.live = self.peak = self.chunk = 0
        self.known: dict[int, Any] = {}
        self.lock = threading.RLock()

    def run(self, node: Callable[[Any], Any], inputs: list[Any], *values: Any) -> Any:
        result = node(dict(zip(inputs, values, strict=True)))
        with self.lock:
            for owner, size in buffers(result):
                if id(owner) not in self.known:
                    forget = functools.partial(self.forget, id(owner), size)
                    self.known[id(owner)] = weakref.ref(owner, forget)
                    self.live += size
                    self.peak, self.chunk = max(self.peak, self.live), max(self.chunk, size)
        return result

    def forget(self, address: int, size: int, _: object) -> None:
        with self.lock:
            del self.known[address]
            self.live -= size


def peak(graph: dict[Any, Any], keys: list[Any], get: Callable[..., Any], **options: Any) -> Peak:
    """The most bytes of arrays and frames that exist at once, but for those in the graph itself."""
    counter, counted = _Counter(), {}
    for key, node in convert_legacy_graph(graph).items():
        if isinstance(node, DataNode):
            counter.known.update({id(owner): owner for owner, _ in buffers(node.value)})
            counted[key] = node
        else:
            inputs = list(node.dependencies)
            run = functools.partial(counter.run, node, inputs)
            counted[key] = Task(key, run, *map(TaskRef, inputs))
    get(counted, keys, **options)
    return Peak(counter.peak, counter.chunk)
