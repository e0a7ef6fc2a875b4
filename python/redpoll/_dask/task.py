"""The Dask task that takes one message to a worker, and brings its answer back.

Each task has a thread of its own, since Dask's calls wait without end for a worker that has frozen.
"""

import contextlib
import queue
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from redpoll._native import TransferLock


@dataclass
class TaskContext:
    """What the tasks of a run share."""

    client: Any
    ended: queue.SimpleQueue[int] = field(default_factory=queue.SimpleQueue)
    uploads: TransferLock = field(default_factory=TransferLock)
    downloads: TransferLock = field(default_factory=TransferLock)


def _entry() -> Callable[..., Any]:
    """A function that is pickled by value, since a worker that can't unpickle a task shuts down."""

    def call(name: str, *arguments: Any) -> Any:
        import importlib

        return getattr(importlib.import_module("redpoll._dask.host"), name)(*arguments)

    return call


class PinnedTask:
    def __init__(self, context: TaskContext, number: int, member: str, size: int) -> None:
        """`size` is about how many bytes may go either way."""
        self.member = member
        self._number = number
        self._context = context
        self._size = size
        self._outcome: bytes | BaseException | None = None
        self._futures: list[Any] = []
        self._done = threading.Event()
        self._is_released = False

    def start(self, name: str, *arguments: Any, shared: bytes | None = None) -> None:
        """Calls the host's function `name`, with `shared` as one more argument if it is given."""
        work = (name, arguments, shared)
        threading.Thread(None, self._run, "redpoll-dask-task", work, daemon=True).start()

    def _run(self, name: str, arguments: tuple[Any, ...], shared: bytes | None) -> None:
        try:
            self._outcome = self._submit_and_wait(name, arguments, shared)
        except BaseException as error:
            self._outcome = error
        self._context.downloads.hold(self._number)
        self._context.ended.put(self._number)
        if self._is_released:
            self.release()

    def _submit_and_wait(self, name: str, arguments: tuple[Any, ...], shared: bytes | None) -> Any:
        client, where, token = self._context.client, [self.member], uuid.uuid4().hex
        if shared is not None:
            self._context.uploads.acquire(self._number, self._size)
            try:
                model = {f"redpoll-model-{token}": shared}
                self._futures += client.scatter(model, workers=where, timeout=2).values()
            finally:
                self._context.uploads.release(self._number)
        if self._is_released:
            return None
        key = f"redpoll-{name}-{token}"
        future = client.submit(_entry(), name, *arguments, *self._futures, key=key, workers=where)
        self._futures.append(future)
        future.add_done_callback(lambda _: self._done.set())
        self._done.wait()
        if self._is_released:
            return None
        self._context.downloads.acquire(self._number, self._size)
        return future.result()

    def take_outcome(self) -> bytes | BaseException | None:
        """The ended task's answer or exception. The worker keeps a copy until `release`."""
        self._context.downloads.release(self._number)
        outcome, self._outcome = self._outcome, None
        return outcome

    def release(self) -> None:
        """Tells Dask to forget the task, which cancels the task or frees its result."""
        self._is_released = True
        self._done.set()
        self.take_outcome()
        with contextlib.suppress(IndexError):
            while True:
                self._futures.pop().release()
