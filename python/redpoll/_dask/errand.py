"""One message's way to a Dask worker, and its answer's way back.

It has a thread of its own, since Dask's calls wait without end for a worker that has frozen.
"""

import contextlib
import queue
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from redpoll._dask.turns import Turns


@dataclass
class Route:
    """What the errands of a run have in common."""

    client: Any
    ended: queue.SimpleQueue["Errand"] = field(default_factory=queue.SimpleQueue)
    outward: Turns = field(default_factory=Turns)
    homeward: Turns = field(default_factory=Turns)


def _entry() -> Callable[..., Any]:
    """A function that is pickled by value. A worker that can't unpickle a task shuts down."""

    def call(name: str, *arguments: Any) -> Any:
        import importlib

        return getattr(importlib.import_module("redpoll._dask.host"), name)(*arguments)

    return call


class Errand:
    def __init__(self, route: Route, member: str, size: int) -> None:
        """`size` is about how many bytes may go either way."""
        self.member = member
        self._route = route
        self._seconds = 0.3 + size / 20e6
        self._outcome: bytes | BaseException | None = None
        self._futures: list[Any] = []
        self._done = threading.Event()
        self._is_recalled = False

    def start(self, name: str, *arguments: Any, shared: bytes | None = None) -> None:
        """Calls the host's function `name`, with `shared` as one more argument if it is given."""
        work = (name, arguments, shared)
        threading.Thread(None, self._go, "redpoll-errand", work, daemon=True).start()

    def _go(self, name: str, arguments: tuple[Any, ...], shared: bytes | None) -> None:
        try:
            self._outcome = self._ask(name, arguments, shared)
        except BaseException as error:
            self._outcome = error
        self._route.homeward.keep(self)
        self._route.ended.put(self)
        if self._is_recalled:
            self.recall()

    def _ask(self, name: str, arguments: tuple[Any, ...], shared: bytes | None) -> Any:
        client, where, token = self._route.client, [self.member], uuid.uuid4().hex
        if shared is not None:
            self._route.outward.take(self, self._seconds)
            try:
                model = {f"redpoll-model-{token}": shared}
                self._futures += client.scatter(model, workers=where, timeout=2).values()
            finally:
                self._route.outward.give_back(self)
        if self._is_recalled:
            return None
        key = f"redpoll-{name}-{token}"
        future = client.submit(_entry(), name, *arguments, *self._futures, key=key, workers=where)
        self._futures.append(future)
        future.add_done_callback(lambda _: self._done.set())
        self._done.wait()
        if self._is_recalled:
            return None
        self._route.homeward.take(self, self._seconds)
        return future.result()

    def take_outcome(self) -> bytes | BaseException | None:
        """The answer or the exception, once the errand has ended. The task stays on the worker."""
        self._route.homeward.give_back(self)
        outcome, self._outcome = self._outcome, None
        return outcome

    def recall(self) -> None:
        """Has Dask forget the task. That stops it, or frees its result."""
        self._is_recalled = True
        self._done.set()
        self.take_outcome()
        with contextlib.suppress(IndexError):
            while True:
                self._futures.pop().release()
