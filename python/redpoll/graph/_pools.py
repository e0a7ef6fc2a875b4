"""Submits single tasks to threads of our own, or to the caller's pool."""

import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from redpoll import _native
from redpoll.graph._threads import ThreadGroup

Outcome = tuple[Any, BaseException | None, int]
"""A task's result or its exception, and the thread that it ran on."""
Report = Callable[[Outcome], None]
Submit = Callable[[Any, dict[Any, Any], Report], None]


@contextlib.contextmanager
def submitter(pool: Any, count: int, group: ThreadGroup) -> Iterator[tuple[Submit, int]]:
    """Gives the function that starts a task, and how many tasks may run at once."""
    if pool is not None:
        size = getattr(pool, "_max_workers", None) or getattr(pool, "_processes", count)
        yield _submit_to(pool), size
        return
    threads = _Threads(group)
    try:
        yield threads.submit, count
    finally:
        threads.jobs.put(None)


def _attempt(task: Any, inputs: dict[Any, Any]) -> Outcome:
    try:
        return _native.evaluate(task, inputs), None, threading.get_ident()
    except BaseException as error:
        return None, error, threading.get_ident()
    finally:
        # The pool's thread may keep the dict, and so the inputs, alive until its next task.
        inputs.clear()


class _Threads:
    """Starts a thread whenever none is idle. An executor's futures would cost more."""

    def __init__(self, group: ThreadGroup) -> None:
        self._group = group
        self.jobs: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._idle: list[None] = []

    def submit(self, task: Any, inputs: dict[Any, Any], report: Report) -> None:
        self.jobs.put((contextvars.copy_context(), task, inputs, report))
        if self._idle:
            self._idle.pop()
        else:
            self._group.spawn(self._work)

    def _work(self) -> None:
        for context, task, inputs, report in iter(self.jobs.get, None):
            outcome = [context.run(_attempt, task, inputs)]
            self._idle.append(None)
            report(outcome.pop())
        self.jobs.put(None)


def _submit_to(pool: Any) -> Submit:
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing.pool import Pool, ThreadPool

    import cloudpickle

    def submit(task: Any, inputs: dict[Any, Any], report: Report) -> None:
        def fail(error: BaseException) -> None:
            report((None, error, 0))

        def settle(future: Any) -> None:
            try:
                report(future.result())
            except BaseException as error:
                fail(error)

        call: tuple[Any, ...]
        if isinstance(pool, ThreadPoolExecutor | ThreadPool):
            call = (contextvars.copy_context().run, _attempt, task, inputs)
        else:
            call = (_attempt_pickled, cloudpickle.dumps((task, inputs)))
        if isinstance(pool, Pool):
            pool.apply_async(call[0], call[1:], {}, report, fail)
        else:
            pool.submit(*call).add_done_callback(settle)

    return submit


def _attempt_pickled(pickled: bytes) -> Outcome:
    import pickle

    return _attempt(*pickle.loads(pickled))
