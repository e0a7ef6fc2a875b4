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


class _Tenant:
    """One job's host on one worker."""

    def __init__(self, worker: Any, program: Program) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="redpoll-", dir=worker.local_directory)
        self.anchors: set[str] = set()
        command = _worker.command([*filter(os.path.isdir, program.path), *sys.path])
        self.host = _native.Host(command, self._payload(program), self.folder.name)

    def _payload(self, program: Program) -> dict[str, Any]:
        if not program.sources:
            return program.payload
        app = sources.install(program.payload["file"], program.sources, Path(self.folder.name))
        return {**program.payload, "file": app}


# By job and worker: several workers may share a process.
_tenants: dict[tuple[str, str], _Tenant] = {}
_lock = threading.Lock()


def prepare(job: str, theirs: str, program: tuple[Any, ...], message: bytes) -> bytes | None:
    worker = distributed.get_worker()
    if theirs != release():
        raise RunError(f"it has {release()}, and the run has {theirs}")
    with _lock:
        tenant = _tenants.get((job, worker.id))
        if tenant is None:
            tenant = _tenants[job, worker.id] = _Tenant(worker, Program(*program))
            threading.Thread(target=_watch, args=(job, worker, tenant), daemon=True).start()
        tenant.anchors.add(worker.get_current_task())
    return tenant.host.prepare(message, _is_wanted(worker))


def perform(job: str, message: bytes, shared: bytes | None = None) -> bytes | None:
    worker = distributed.get_worker()
    tenant = _tenants.get((job, worker.id))
    return None if tenant is None else tenant.host.perform(message, shared, _is_wanted(worker))


def _is_wanted(worker: Any) -> Callable[[], bool]:
    """Dask can't stop a task's thread, but it marks a task that nobody waits for."""
    key = worker.get_current_task()
    return lambda: _is_known(worker, key)


def _is_known(worker: Any, key: str) -> bool:
    state = getattr(worker.state.tasks.get(key), "state", "forgotten")
    is_leaving = worker.status.name in ("closing", "closed", "failed")
    return not is_leaving and state not in ("cancelled", "released", "forgotten")


def _watch(job: str, worker: Any, tenant: _Tenant) -> None:
    """Ends the host when its run has ended, in whatever way."""
    while True:
        time.sleep(0.2)
        with _lock:
            tenant.anchors = {key for key in tenant.anchors if _is_known(worker, key)}
            if not tenant.anchors:
                del _tenants[job, worker.id]
                break
    tenant.host.close()
    tenant.folder.cleanup()
