"""Computes a graph with callbacks, a cache or a pool, step by step from the calling thread.

Callbacks must run on that thread, and neither a cache nor a pool need be thread-safe.
"""

import functools
import queue
from collections.abc import MutableMapping, Sequence
from typing import Any

from redpoll import _native
from redpoll.graph._dask import as_nodes
from redpoll.graph._pools import Outcome, Submit, submitter
from redpoll.graph._state import CallbackState
from redpoll.graph._threads import ThreadGroup

# One callback of Dask's: its five functions, any of which may be None, at the indices below.
Hooks = Sequence[Any]
_START, _START_STATE, _PRETASK, _POSTTASK, _FINISH = range(5)


def compute(
    graph: dict[Any, Any],
    outputs: list[Any],
    cache: MutableMapping[Any, Any] | None,
    threads: int,
    pool: Any,
    callbacks: list[Hooks],
    rerun: bool,
    group: ThreadGroup,
) -> list[Any]:
    cache = {} if cache is None else cache
    if callbacks:
        graph = as_nodes(graph, {*graph, *cache})
    started: list[Hooks] = []
    fields: dict[str, Any] = {}
    failed = True
    try:
        for hooks in callbacks:
            if hooks[_START]:
                hooks[_START](graph)
            started.append(hooks)
        computation = _Computation(graph, outputs, cache, callbacks)
        if computation.state is not None:
            fields = computation.state.fields
        _call(callbacks, _START_STATE, graph, fields)
        with submitter(pool, threads, group) as (submit, width):
            computation.run(submit, width, rerun, group)
        failed = False
    finally:
        _call(started, _FINISH, graph, fields, failed)
    return [cache[key] for key in outputs]


def _call(callbacks: list[Hooks], hook: int, *arguments: Any) -> None:
    for hooks in callbacks:
        if hooks[hook]:
            hooks[hook](*arguments)


def _next(ended: queue.SimpleQueue[tuple[int, Outcome]], group: ThreadGroup) -> tuple[int, Outcome]:
    while True:
        group.check()
        try:
            return ended.get(timeout=0.02)
        except queue.Empty:
            continue


class _Computation:
    def __init__(
        self,
        graph: dict[Any, Any],
        outputs: list[Any],
        cache: MutableMapping[Any, Any],
        callbacks: list[Hooks],
    ) -> None:
        self.graph, self.cache, self.callbacks = graph, cache, callbacks
        self.plan = _native.Plan(graph, outputs, [key for key in cache if key not in graph])
        self.steps = self.plan.steps
        for key, _, is_data in self.steps:
            if is_data and key in graph:
                cache[key] = _native.evaluate(graph[key], {})
        self.state = CallbackState(self.steps, cache) if callbacks else None

    def run(self, submit: Submit, width: int, rerun: bool, group: ThreadGroup) -> None:
        ended: queue.SimpleQueue[tuple[int, Outcome]] = queue.SimpleQueue()

        def report(step: int, outcome: Outcome) -> None:
            ended.put((step, outcome))

        running = 0
        while True:
            while running < width and (step := self.plan.start()) is not None:
                if self.state is not None:
                    self.state.start(step)
                    key = self.steps[step][0]
                    _call(self.callbacks, _PRETASK, key, self.graph, self.state.fields)
                submit(*self._task(step), functools.partial(report, step))
                running += 1
            if not running:
                return
            self._finish(*_next(ended, group), rerun)
            running -= 1

    def _task(self, step: int) -> tuple[Any, dict[Any, Any]]:
        key, inputs, _ = self.steps[step]
        keys = (self.steps[input][0] for input in inputs)
        return self.graph[key], {key: self.cache[key] for key in keys}

    def _finish(self, step: int, outcome: Outcome, rerun: bool) -> None:
        (result, error, thread), key = outcome, self.steps[step][0]
        if error is not None:
            if rerun:
                _native.evaluate(*self._task(step))
            raise error
        self.cache[key] = result
        plans = self.plan.plans
        released = [self.steps[input][0] for input in self.plan.finish(step, result)]
        for input in released:
            # What the caller put into the cache stays.
            if input in self.graph:
                del self.cache[input]
        if self.state is not None:
            if self.plan.plans != plans:
                self.state.reorder(self.plan.ranks())
            self.state.finish(step, released)
            _call(self.callbacks, _POSTTASK, key, result, self.graph, self.state.fields, thread)
