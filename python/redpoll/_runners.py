"""Where clients execute."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from redpoll import _checks, _native


class Runner:
    """The base of Redpoll's runners. It is not meant to be subclassed elsewhere."""


@dataclass(frozen=True)
class LocalRunner(Runner):
    """Simulates clients in processes on this machine."""

    workers: int | None = None
    """By default one for each core or device. With 0, clients run in this process."""
    threads: int = 1
    """The threads of each worker's math libraries, whose sums depend on it."""
    devices: Sequence[str] | None = None
    """Dealt out to the workers as `ctx.device`, such as `["cuda:0", "cuda:1"]`."""

    def __post_init__(self) -> None:
        if self.workers is not None:
            _checks.count("workers", self.workers)
        _check_processes(self)


@dataclass(frozen=True)
class DaskRunner(Runner):
    """Simulates clients on a `dask.distributed` cluster, in one process beside each worker."""

    client: Any
    """A `distributed.Client`, its scheduler's address, or the scheduler's file."""
    threads: int = 1
    """The threads of each process's math libraries, whose sums depend on it."""
    devices: Sequence[str] | None = None
    """Dealt out to the workers as `ctx.device`."""

    def __post_init__(self) -> None:
        if isinstance(self.client, str | os.PathLike) and os.fspath(self.client):
            object.__setattr__(self, "client", os.fspath(self.client))
        elif not hasattr(self.client, "scatter"):
            raise TypeError(
                f"client must be a distributed.Client or an address, not {self.client!r}"
            )
        elif self.client.asynchronous:
            raise TypeError("client must be a blocking one, not one made with asynchronous=True")
        _check_processes(self)


def _check_processes(runner: LocalRunner | DaskRunner) -> None:
    _checks.count("threads", runner.threads, least=1)
    if runner.devices is not None:
        devices = [runner.devices] if isinstance(runner.devices, str) else runner.devices
        object.__setattr__(runner, "devices", tuple(map(str, devices)))


@dataclass(frozen=True, repr=False)
class StoreRunner(Runner):
    """Trains on workers that share only a store: `redpoll worker app.py --store URL`."""

    url: str | os.PathLike[str]
    """A directory, a URL such as `redis://host:6379`, or a file that holds a URL."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", _checks.store(self.url))
        _native.show_store(self.url)

    def __repr__(self) -> str:
        return f"StoreRunner({_native.show_store(self.url)!r})"
