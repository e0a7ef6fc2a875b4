"""The threads on which tasks run. They are used again, with whatever tasks keep in them."""

import atexit
import contextlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Self

_IDLE_SECONDS = 60

_Mailbox = queue.SimpleQueue[tuple["Crew", Callable[[], None]]]
_idle: list[_Mailbox] = []
_busy: set[_Mailbox] = set()
_crews: set["Crew"] = set()
_mine = threading.local()
_exiting = threading.Event()


class Crew:
    """The threads of one computation."""

    def __enter__(self) -> Self:
        self._outer: Crew | None = getattr(_mine, "crew", None)
        self.check()
        _crews.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _crews.discard(self)

    def spawn(self, work: Callable[[], None]) -> None:
        try:
            mailbox = _idle.pop()
        except IndexError:
            mailbox = _Mailbox()
            threading.Thread(None, _serve, "redpoll-graph", (mailbox,), daemon=True).start()
        mailbox.put((self, work))

    def check(self) -> None:
        """Ends the calling thread's work, in silence, if nobody is left to want the result."""
        if self._outer is None:
            if _exiting.is_set() and threading.current_thread().daemon:
                raise SystemExit
        elif self._outer not in _crews:
            raise SystemExit


def _serve(mailbox: _Mailbox) -> None:
    while True:
        try:
            _mine.crew, work = mailbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with contextlib.suppress(ValueError):
                _idle.remove(mailbox)
                return
            continue
        _busy.add(mailbox)
        try:
            work()
        finally:
            del work
            _busy.discard(mailbox)
        _idle.append(mailbox)


@atexit.register
def _wait_for_tasks() -> None:
    """Python would end their threads by unwinding through Rust, which aborts."""
    _exiting.set()
    try:
        while _busy or _crews:
            time.sleep(0.005)
    except KeyboardInterrupt:
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


def _forget() -> None:
    """A fork has only the thread that made it."""
    for known in (_idle, _busy, _crews):
        known.clear()
    _mine.crew = None


os.register_at_fork(after_in_child=_forget)
