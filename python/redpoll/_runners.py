"""Where clients and functions execute."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from redpoll import _app, _checks, _functions, _native, _sessions, _worker
from redpoll._app import App
from redpoll._errors import BadValue
from redpoll._functions import Measurement
from redpoll.device import Device


class Runner:
    """The base of Redpoll's runners. It is not meant to be subclassed elsewhere.

    `LocalRunner` and `FleetRunner` also call an app's functions. On a fleet, each call leases a
    worker of the kind or name `on` with `priority`, after a wait of up to `request_timeout`
    seconds, and is made again, up to twice, if that worker is lost. `LocalRunner` ignores those
    three, so the same code runs on both. `timeout` ends a call that takes longer.
    """

    def map(
        self,
        function_name: str,
        inputs: Iterable[Any],
        *more: Iterable[Any],
        on: str | None = None,
        priority: int = 1,
        request_timeout: float | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """The function's result for each input, in order. The first error ends the other calls.

        With `more`, it gets an argument from each, as with Python's `map`.
        """
        lease = _functions.lease_options(on, priority, request_timeout, None)
        options = _functions.call_options(timeout)
        calls = list(zip(inputs, *more, strict=True))
        return self._caller(function_name).map(function_name, lease, options, calls)

    def measure(
        self,
        function_name: str,
        inputs: Iterable[Any],
        *more: Iterable[Any],
        device: Device | str | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        cooldown_interval_ms: float = 0,
        on: str | None = None,
        priority: int = 1,
        request_timeout: float | None = None,
        timeout: float | None = None,
    ) -> list[Measurement]:
        """As `map`, but gives what `WorkerSession.time_evaluator` would for each input."""
        options = _functions.timing_options(
            device, number, repeat, min_repeat_ms, cooldown_interval_ms, timeout
        )
        lease = _functions.lease_options(on, priority, request_timeout, None)
        calls = list(zip(inputs, *more, strict=True))
        return self._caller(function_name).map(function_name, lease, options, calls)

    def function(
        self,
        name: str,
        on: str | None = None,
        *,
        priority: int = 1,
        request_timeout: float | None = None,
        timeout: float | None = None,
    ) -> Callable[..., Any]:
        """The function as a plain callable, which any thread and any task graph can call."""
        lease = _functions.lease_options(on, priority, request_timeout, None)
        options = _functions.call_options(timeout)
        caller = self._caller(name)

        def function(*positional: Any, **named: Any) -> Any:
            return caller.call(name, lease, options, positional, named)

        function.__name__ = function.__qualname__ = name
        return function

    def _caller(self, name: str) -> _native.Caller:
        raise TypeError(f"a {type(self).__name__} only trains: use a LocalRunner or a FleetRunner")


@dataclass(frozen=True)
class LocalRunner(Runner):
    """Simulates clients, and calls functions, in processes on this machine."""

    workers: int | None = None
    """By default one for each device, or each `threads` cores. With 0, clients run right here."""
    threads: int = 1
    """The threads of each worker's math libraries, whose sums depend on it."""
    devices: Sequence[str] | None = None
    """Dealt out to the workers as `ctx.device`, such as `["cuda:0", "cuda:1"]`."""
    processes: int = field(default=1, kw_only=True)
    """How many processes each worker is. Several get the environment that `torchrun` gives."""

    app: App | None = field(default=None, kw_only=True, repr=False)
    """Whose functions it calls; by default the app that was last given one of that name."""
    _cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.workers is not None:
            _checks.count("workers", self.workers)
        _checks.count("processes", self.processes, least=1)
        if not isinstance(self.app, App | None):
            raise TypeError(f"app must be a redpoll.App, not {self.app!r}")
        _check_threads_and_devices(self)

    def _caller(self, name: str) -> _native.Caller:
        app = self.app or _app.owners.get(_checks.text("a function's name", name))
        if app is None or name not in app._functions:
            known = ", ".join(app._functions if app else _app.owners) or "none"
            raise BadValue(f"no @app.function is called {name!r}; there are: {known}")
        program = None if self.workers == 0 else _worker.program(app, for_runs=False)
        # The processes are kept for as long as they would get the same code and globals.
        key = os.getpid(), program or dict(app._functions)
        if self._cache.get("key") != key:
            self._cache.update(key=key, caller=_native.Caller.local(self, app, program))
        caller: _native.Caller = self._cache["caller"]
        return caller

    def __reduce__(self) -> tuple[Any, ...]:
        named = {"app": self.app, "processes": self.processes}
        return LocalRunner, (self.workers, self.threads, self.devices), named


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
        _check_threads_and_devices(self)


def _check_threads_and_devices(runner: LocalRunner | DaskRunner) -> None:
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


class FleetRunner(Runner):
    """Trains and calls functions on a manager's workers. It takes what `connect_manager` does."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        ca: str | os.PathLike[str] | None = None,
        via: str | None = None,
    ) -> None:
        endpoint = _sessions.endpoint(url, ca, via)
        self._address, self._fleet = str(endpoint), _native.Caller.fleet(endpoint)

    @classmethod
    def listen(
        cls,
        address: str,
        *,
        advertise: str | None = None,
        cert: str | os.PathLike[str] | None = None,
        key: str | os.PathLike[str] | None = None,
    ) -> Self:
        """The runner with a manager of its own, which starts when a `Run` is made with it.

        The manager keeps its files in the run's folder, `join.url` among them, and serves for as
        long as the runner or the run is there.

        Args:
            address: `HOST:PORT`. Port 0 picks the port of the last start, or else a free one.
            advertise: The `NAME:PORT` for the URLs, if others reach it under another address.
            cert, key: Your own certificate and its key, in PEM.
        """
        chain, secret = _checks.path("cert", cert), _checks.path("key", key)
        if (chain is None) != (secret is None):
            raise TypeError("give both cert and key, or neither")
        runner = cls.__new__(cls)
        runner._address = _checks.text("address", address)
        name = _checks.optional(_checks.text, "advertise", advertise)
        own = (chain, secret) if chain and secret else None
        runner._fleet = _native.Caller.listening(address, name, own)
        return runner

    def _caller(self, name: str) -> _native.Caller:
        return self._fleet

    def __repr__(self) -> str:
        return f"<FleetRunner {self._address}>"
