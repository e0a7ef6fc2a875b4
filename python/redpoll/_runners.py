"""Where clients execute."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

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
        _checks.count("threads", self.threads, least=1)
        if self.devices is not None:
            devices = [self.devices] if isinstance(self.devices, str) else self.devices
            object.__setattr__(self, "devices", tuple(map(str, devices)))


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
