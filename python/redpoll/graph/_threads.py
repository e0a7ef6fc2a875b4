"""Keeps the threads on which tasks run. They are reused, with their thread-local data."""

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

_Mailbox = queue.SimpleQueue[tuple["ThreadGroup", Callable[[], None]]]
_idle: list[_Mailbox] = []
_busy: set[_Mailbox] = set()
_groups: set["ThreadGroup"] = set()
_local = threading.local()
_exiting = threading.Event()


class ThreadGroup:
    """The threads of one computation."""

    def __enter__(self) -> Self:
        self._outer: ThreadGroup | None = getattr(_local, "group", None)
        self._used: set[_Mailbox] = set()
        self.check()
        _groups.add(self)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        _groups.discard(self)
        if error_type is None:
            # No task is left, so the next computation need not wait until each thread has noticed.
            for mailbox in self._used.copy():
                self.free(mailbox)

    def free(self, mailbox: _Mailbox) -> None:
        """Marks a thread as idle, unless this group has already given it up."""
        with contextlib.suppress(KeyError):
            self._used.remove(mailbox)
            _idle.append(mailbox)

    def spawn(self, work: Callable[[], None]) -> None:
        try:
            mailbox = _idle.pop()
        except IndexError:
            mailbox = _Mailbox()
            threading.Thread(None, _serve, "redpoll-graph", (mailbox,), daemon=True).start()
        self._used.add(mailbox)
        mailbox.put((self, work))

    def check(self) -> None:
        """Raises `SystemExit` if the outer computation has ended, or in a daemon thread at exit."""
        if self._outer is None:
            if _exiting.is_set() and threading.current_thread().daemon:
                raise SystemExit
        elif self._outer not in _groups:
            raise SystemExit


def _serve(mailbox: _Mailbox) -> None:
    while True:
        try:
            _local.group, work = mailbox.get(timeout=_IDLE_SECONDS)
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
        _local.group.free(mailbox)


@atexit.register
def _wait_for_tasks() -> None:
    """Python would end a running task's thread by unwinding through Rust, which aborts."""
    _exiting.set()
    try:
        while _busy or _groups:
            time.sleep(0.005)
    except KeyboardInterrupt:
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


def _forget() -> None:
    """Forgets all threads: a forked child has only the one that called `fork`."""
    for group in _groups:
        group._used.clear()
    for known in (_idle, _busy, _groups):
        known.clear()
    _local.group = None


os.register_at_fork(after_in_child=_forget)
