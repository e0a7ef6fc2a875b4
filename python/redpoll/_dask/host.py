"""The tasks that run on Dask's workers."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import distributed

from redpoll import _native, _worker
from redpoll._dask import sources
from redpoll._errors import RunError


class Program(NamedTuple):
    payload: dict[str, Any]
    sources: dict[str, bytes]
    """The app's files by their paths, if it was found in a file or a folder."""
    path: list[str]
    """Where the coordinator finds the user's own modules. The worker may see those folders too."""


def release() -> str:
    return f"Redpoll {_native.VERSION} on Python {sys.version_info[0]}.{sys.version_info[1]}"


class _JobHost:
    """One job's host on one worker, and the temporary folder with its files."""

    def __init__(self, worker: Any, program: Program) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="redpoll-", dir=worker.local_directory)
        command = _worker.command([*filter(os.path.isdir, program.path), *sys.path])
        self.host = _native.Host(command, self._payload(program), self.folder.name)

    def _payload(self, program: Program) -> dict[str, Any]:
        if not program.sources:
            return program.payload
        app = sources.install(program.payload["file"], program.sources, Path(self.folder.name))
        return {**program.payload, "file": app}


_hosts: "_native.LiveHosts[_JobHost]" = _native.LiveHosts()


def prepare(job: str, theirs: str, program: tuple[Any, ...], message: bytes) -> bytes | None:
    worker = distributed.get_worker()
    if theirs != release():
        raise RunError(f"it has {release()}, and the run has {theirs}")
    key, new = (job, worker.id), None
    while (found := _hosts.keep_alive(key, worker.get_current_task(), new)) is None:
        new = _JobHost(worker, Program(*program))
    if found is new:
        threading.Thread(target=_watch, args=(key, worker), daemon=True).start()
    return found.host.prepare(message, _is_wanted(worker))


def perform(job: str, message: bytes, shared: bytes | None = None) -> bytes | None:
    worker = distributed.get_worker()
    found = _hosts.get((job, worker.id))
    return None if found is None else found.host.perform(message, shared, _is_wanted(worker))


def _is_wanted(worker: Any) -> Callable[[], bool]:
    """A check of whether anyone still waits for the current task. Dask can't stop its thread."""
    key = worker.get_current_task()
    return lambda: _is_known(worker, key)


def _is_known(worker: Any, key: str) -> bool:
    state = getattr(worker.state.tasks.get(key), "state", "forgotten")
    is_leaving = worker.status.name in ("closing", "closed", "failed")
    return not is_leaving and state not in ("cancelled", "released", "forgotten")


def _watch(key: tuple[str, str], worker: Any) -> None:
    """Closes the host once Dask has released its tasks, however the run has ended."""
    ended = None
    while ended is None:
        time.sleep(0.2)
        released = [task for task in _hosts.tasks(key) if not _is_known(worker, task)]
        ended = _hosts.forget_tasks(key, released)
    ended.host.close()
    ended.folder.cleanup()
