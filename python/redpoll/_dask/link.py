"""Carries the runner's messages to Dask's workers as tasks, each pinned to its worker."""

import asyncio
import os
import queue
import sys
import time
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
from redpoll._dask.errand import Errand, Route

# What a worker's end looks like from here. Scattering to one that has just left is a KeyError.
_LOSSES = (CancelledError, asyncio.CancelledError, distributed.KilledWorker, OSError, KeyError)
# A worker that Dask has paused for lack of memory counts as gone after this many seconds.
_LONGEST_PAUSE = 5


class Link:
    def __init__(self, client: Any, payload: dict[str, Any]) -> None:
        self._owns_client = isinstance(client, str)
        self._program = _program(payload)
        self._route = Route(_connect(client) if self._owns_client else client)
        self._job = uuid.uuid4().hex
        self._shared = b""
        self._sent: dict[str, Errand] = {}
        # A host lives as long as the task that prepared it, which Dask forgets when we are gone.
        self._anchors: dict[str, list[Errand]] = {}
        self._last_running: dict[str, float] = {}

    def _check_client(self) -> None:
        if self._route.client.status in ("closing", "closed"):
            raise RunError("the Dask client is closed, or has lost its scheduler")

    def members(self) -> list[str]:
        self._check_client()
        try:
            workers = self._route.client.scheduler_info(n_workers=-1).get("workers", {})
        except (OSError, AttributeError) as error:
            raise RunError(f"the Dask scheduler does not answer: {error}") from error
        now, before = time.monotonic(), self._last_running
        self._last_running = {
            address: now if worker["status"] == "running" else before[address]
            for address, worker in workers.items()
            if worker["status"] == "running" or address in before
        }
        return sorted(x for x, last in self._last_running.items() if now - last < _LONGEST_PAUSE)

    def prepare(self, member: str, message: bytes) -> None:
        errand = self._sent[member] = Errand(self._route, member, 0)
        self._anchors.setdefault(member, []).append(errand)
        errand.start("prepare", self._job, host.release(), tuple(self._program), message)

    def share(self, shared: bytes) -> None:
        self._shared = shared

    def perform(self, member: str, message: bytes, needs_shared: bool) -> None:
        errand = self._sent[member] = Errand(self._route, member, len(self._shared))
        errand.start("perform", self._job, message, shared=self._shared if needs_shared else None)

    def receive(self, wait: float) -> tuple[str, bytes | None, str] | None:
        try:
            errand = self._route.ended.get(timeout=wait)
        except queue.Empty:
            return None
        member, answer = errand.member, errand.take_outcome()
        if self._sent.get(member) is not errand:
            return None
        del self._sent[member]
        anchors = self._anchors[member]
        if errand not in anchors:
            errand.recall()
        elif isinstance(answer, bytes):
            # It has taken over from those before it.
            while anchors[0] is not errand:
                anchors.pop(0).recall()
        if isinstance(answer, bytes | None):
            return member, answer, "the worker has no process for the run"
        if isinstance(answer, _LOSSES) and not isinstance(answer, Error):
            return member, None, repr(answer)
        self._check_client()
        advice = f"\n  Each worker needs {host.release()}." * isinstance(answer, ImportError)
        raise RunError(
            f"the Dask worker {member} can't serve the run: {answer}{advice}"
        ) from answer

    def recall(self, member: str, is_gone: bool) -> None:
        anchors = self._anchors.pop(member, []) if is_gone else []
        for errand in filter(None, [self._sent.pop(member, None), *anchors]):
            errand.recall()

    def close(self) -> None:
        for member in list(self._anchors):
            self.recall(member, is_gone=True)
        self.share(b"")
        if self._owns_client:
            self._route.client.close()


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
