"""Carries the runner's messages to Dask's workers as tasks, each pinned to its worker."""

import asyncio
import os
import sys
import uuid
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from redpoll._errors import Error, RunError

try:
    import distributed
except ImportError as error:
    raise RunError("a run on Dask needs it installed: pip install 'dask[distributed]'") from error

from redpoll._dask import host
from redpoll._dask.fetcher import Fetcher

# What a worker's end looks like from here.
_LOSSES = (CancelledError, asyncio.CancelledError, distributed.KilledWorker, OSError)


class Link:
    def __init__(self, client: Any, payload: dict[str, Any]) -> None:
        self._owns_client = isinstance(client, str)
        self._client = _connect(client) if self._owns_client else client
        self._job = uuid.uuid4().hex
        self._program = _program(payload)
        self._shared = b""
        self._scattered: Any = None
        self._sent: dict[str, Any] = {}
        # A host lives as long as the task that prepared it, which Dask forgets when we are gone.
        self._anchors: dict[str, list[Any]] = {}
        self._fetcher = Fetcher()
        self._refusals: list[tuple[str, None, str]] = []

    def members(self) -> list[str]:
        if self._client.status in ("closing", "closed"):
            raise RunError("the Dask client is closed, or has lost its scheduler")
        try:
            return sorted(self._client.nthreads())
        except (OSError, AttributeError) as error:
            raise RunError(f"the Dask scheduler does not answer: {error}") from error

    def prepare(self, member: str, message: bytes) -> None:
        future = self._submit(member, host.prepare, self._program, message)
        # The one before keeps the host until this one has taken over.
        self._anchors[member] = [*self._anchors.get(member, [])[-1:], future]

    def share(self, shared: bytes) -> None:
        self._shared, self._scattered = shared, None

    def perform(self, member: str, message: bytes, needs_shared: bool) -> None:
        try:
            shared = self._scatter(member) if needs_shared else None
        except (*_LOSSES, KeyError) as error:
            self._refusals.append((member, None, repr(error)))
        else:
            self._submit(member, host.perform, message, shared)

    def _scatter(self, member: str) -> Any:
        """The shared value on the cluster. Other workers fetch it from those that have it."""
        if self._scattered is None or self._scattered.status != "finished":
            key = f"redpoll-model-{uuid.uuid4().hex}"
            scattered = self._client.scatter({key: self._shared}, workers=[member], timeout=2)
            self._scattered = scattered[key]
        return self._scattered

    def _submit(self, member: str, function: Any, *arguments: Any) -> Any:
        key = f"redpoll-{function.__name__}-{uuid.uuid4().hex}"
        future = self._sent[member] = self._client.submit(
            function, self._job, *arguments, key=key, workers=[member]
        )
        self._fetcher.add(future)
        return future

    def receive(self, wait: float) -> tuple[str, bytes | None, str] | None:
        if self._refusals:
            return self._refusals.pop()
        future, answer = self._fetcher.take(wait)
        member = next((member for member, sent in self._sent.items() if sent is future), None)
        if member is None:
            return None
        del self._sent[member]
        if isinstance(answer, bytes | None):
            return member, answer, "the worker has no process for the run"
        if isinstance(answer, _LOSSES):
            return member, None, repr(answer)
        if isinstance(answer, Error):
            raise RunError(f"the Dask worker {member} can't serve the run: {answer}") from answer
        raise RunError(
            f"the Dask worker {member} can't serve the run: {answer!r}\n"
            f"  The scheduler and each worker need {host.release()}."
        ) from answer

    def recall(self, member: str, is_gone: bool) -> None:
        anchors = self._anchors.pop(member, []) if is_gone else []
        for future in filter(None, [self._sent.pop(member, None), *anchors]):
            future.release()

    def close(self) -> None:
        for member in list(self._anchors):
            self.recall(member, is_gone=True)
        self.share(b"")
        self._fetcher.close()
        if self._owns_client:
            self._client.close()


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
    folders = [os.path.abspath(folder) for folder in sys.path]
    path = [folder for folder in folders if not any(map(Path(folder).is_relative_to, ours))]
    source = Path(host.file_of(payload)[0]).read_bytes() if "file" in payload else None
    return host.Program(host.release(), payload, source, path)
