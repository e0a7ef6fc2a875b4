"""The coordinator's calls of Dask: it lists the workers, and starts and releases tasks."""

import asyncio
import os
import queue
import sys
import uuid
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from redpoll import _importing
from redpoll._errors import Error, RunError

try:
    import distributed
except ImportError as error:
    raise RunError("a run on Dask needs it installed: pip install 'dask[distributed]'") from error

from redpoll._dask import host, sources
from redpoll._dask.task import PinnedTask, TaskContext

# The errors that mean a lost worker. Scattering to one that has just left is a KeyError.
_LOSSES = (CancelledError, asyncio.CancelledError, distributed.KilledWorker, OSError, KeyError)


class Scheduler:
    """Rust's `TaskScheduler`, whose `TaskLink` decides which tasks to start and to release."""

    def __init__(self, client: Any, payload: dict[str, Any]) -> None:
        self._owns_client = isinstance(client, str)
        self._program = _program(payload)
        self._context = TaskContext(_connect(client) if self._owns_client else client)
        self._job = uuid.uuid4().hex
        self._shared = b""
        self._tasks: dict[int, PinnedTask] = {}

    def _check_client(self) -> None:
        if self._context.client.status in ("closing", "closed"):
            raise RunError("the Dask client is closed, or has lost its scheduler")

    def workers(self) -> list[tuple[str, bool]]:
        self._check_client()
        try:
            workers = self._context.client.scheduler_info(n_workers=-1).get("workers", {})
        except (OSError, AttributeError) as error:
            raise RunError(f"the Dask scheduler does not answer: {error}") from error
        return [(address, worker["status"] == "running") for address, worker in workers.items()]

    def prepare(self, number: int, member: str, message: bytes) -> None:
        task = self._tasks[number] = PinnedTask(self._context, number, member, 0)
        task.start("prepare", self._job, host.release(), tuple(self._program), message)

    def share(self, shared: bytes) -> None:
        self._shared = shared

    def perform(self, number: int, member: str, message: bytes, needs_shared: bool) -> None:
        task = self._tasks[number] = PinnedTask(self._context, number, member, len(self._shared))
        task.start("perform", self._job, message, shared=self._shared if needs_shared else None)

    def next_ended(self, wait: float) -> int | None:
        try:
            return self._context.ended.get(timeout=wait)
        except queue.Empty:
            return None

    def take_answer(self, number: int) -> tuple[bytes | None, str]:
        """The task's answer, or None and why it was lost."""
        task = self._tasks[number]
        answer = task.take_outcome()
        if isinstance(answer, bytes | None):
            return answer, "the worker has no process for the run"
        if isinstance(answer, _LOSSES) and not isinstance(answer, Error):
            return None, repr(answer)
        self._check_client()
        advice = f"\n  Each worker needs {host.release()}." * isinstance(answer, ImportError)
        raise RunError(
            f"the Dask worker {task.member} can't serve the run: {answer}{advice}"
        ) from answer

    def release(self, number: int) -> None:
        if task := self._tasks.pop(number, None):
            task.release()

    def close(self) -> None:
        for number in list(self._tasks):
            self.release(number)
        self.share(b"")
        if self._owns_client:
            self._context.client.close()


def _connect(address: str) -> Any:
    is_file = os.path.isfile(address)
    if not is_file and ":" not in address:
        raise RunError(f"cannot use {address}: there is no such file, and an address is HOST:PORT")
    where = {"scheduler_file" if is_file else "address": address}
    try:
        return distributed.Client(**where, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RunError(f"cannot reach a Dask scheduler at {address}: {error}") from error


def _program(payload: dict[str, Any]) -> host.Program:
    ours = (sys.prefix, sys.base_prefix)
    folders = [
        os.path.abspath(folder) for folder in sys.path if folder not in _importing.late_folders
    ]
    path = [folder for folder in folders if not any(map(Path(folder).is_relative_to, ours))]
    files = sources.collect(payload["file"]) if "file" in payload else {}
    return host.Program({**payload, "folder": os.getcwdb()}, files, path)
