"""Fetches the results of Dask's futures as they end, but never more than one ahead.

It has a thread for that, since fetching from a worker that has just died waits until the future is
released.
"""

import queue
import threading
from typing import Any


class Fetcher:
    def __init__(self) -> None:
        self._ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._fetched: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self._room = threading.Semaphore()
        self._is_closed = False
        threading.Thread(target=self._work, name="redpoll-fetcher", daemon=True).start()

    def add(self, future: Any) -> None:
        future.add_done_callback(self._ended.put)

    def take(self, wait: float) -> tuple[Any, Any]:
        """A future with its result or exception; two `None`s if there is none within `wait`."""
        try:
            fetched = self._fetched.get(timeout=wait)
        except queue.Empty:
            return None, None
        self._room.release()
        return fetched

    def close(self) -> None:
        self._is_closed = True
        self._ended.put(None)
        self._room.release()

    def _work(self) -> None:
        while self._room.acquire() and not self._is_closed:
            self._fetched.put(_outcome(self._ended.get()))


def _outcome(future: Any) -> tuple[Any, Any]:
    try:
        return future, future and future.result()
    except BaseException as error:
        return future, error
