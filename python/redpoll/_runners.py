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
    """The base class of Redpoll's runners. Don't subclass it yourself.

    Every runner can execute a run's clients. `LocalRunner` and `FleetRunner` can also call an app's
    functions, through the methods of this class.

    On a fleet, each call leases a worker. `on` is that worker's kind or name, `priority` is the
    priority of the request, and `request_timeout` is the most seconds to wait for the worker. If
    the worker is lost, the call is repeated, up to twice. `LocalRunner` ignores those three
    arguments, so the same code runs on both runners.

    `timeout` ends a call that takes more than that many seconds.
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
        """Calls the function with each input, and returns the results in order.

        The first error ends the other calls. With `more`, the function gets one argument from each
        iterable, as with Python's `map`.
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
        """Times the function with each input, and returns a `Measurement` for each.

        The inputs are as for `map`. The timing options are as for `WorkerSession.time_evaluator`.
        """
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
        """Returns the function `name` as a plain callable, for any thread or task graph to call."""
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
    """How many workers to start. The default is one for each device, or else one for every
    `threads` cores. With 0, clients run in the calling process."""
    threads: int = 1
    """How many threads each worker's math libraries use. Their sums depend on this number."""
    devices: Sequence[str] | None = None
    """The devices to share out among the workers as `ctx.device`, such as
    `["cuda:0", "cuda:1"]`."""
    processes: int = field(default=1, kw_only=True)
    """How many processes make up each worker. If there are several, they get the environment that
    `torchrun` gives."""

    app: App | None = field(default=None, kw_only=True, repr=False)
    """The app whose functions the runner calls. By default, it is the app that last registered a
    function of the requested name."""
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
    """How many threads each process's math libraries use. Their sums depend on this number."""
    devices: Sequence[str] | None = None
    """The devices to share out among the workers as `ctx.device`."""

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
    """Trains on workers that share only a store with the run.

    Start each worker with `redpoll worker app.py --store URL`.
    """

    url: str | os.PathLike[str]
    """The store: a directory, a URL such as `redis://host:6379`, or a file that holds a URL."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", _checks.store(self.url))
        _native.show_store(self.url)

    def __repr__(self) -> str:
        return f"StoreRunner({_native.show_store(self.url)!r})"


class FleetRunner(Runner):
    """Trains, and calls functions, on a manager's workers.

    The arguments are those of `redpoll.connect_manager`.
    """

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
        """Returns a runner with its own manager, which starts when you make a `Run` with it.

        The manager keeps its files, such as `join.url`, in the run's folder. It serves for as long
        as the runner or the run exists.

        Args:
            address: The `HOST:PORT` to listen on. Port 0 picks the port of the last start, or else
                a free one.
            advertise: The `NAME:PORT` to put in the URLs, if others reach the manager at another
                address.
            cert: Your own certificate, as a PEM file.
            key: That certificate's key, as a PEM file.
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
