"""Sessions with a fleet: one leases workers from a manager, and one uses a leased worker."""

import json
import os
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeVar, overload

from redpoll import _checks, _functions, _native
from redpoll._errors import BadValue
from redpoll._functions import Measurement
from redpoll.device import Device
from redpoll.device import device as parse_device

_Path = str | os.PathLike[str]
_Result = TypeVar("_Result")


def endpoint(url: _Path, ca: _Path | None, via: str | None) -> _native.Endpoint:
    if not isinstance(url, str | os.PathLike):
        # The message leaves out the value, which may hold a token.
        raise TypeError(f"url must be a URL or a path, not {type(url).__name__}")
    gateway = _checks.optional(_checks.text, "via", via)
    return _native.Endpoint(os.fspath(url), _checks.path("ca", ca), gateway)


def connect_manager(
    url: _Path, *, ca: _Path | None = None, via: str | None = None
) -> "ManagerSession":
    """Connects to a manager, from which you can then lease workers.

    Args:
        url: The manager's `admin.url`, or the URL of a lease token. Give the file or its text.
        ca: The certificate authority to trust if the URL has no fingerprint; by default the
            system's authorities.
        via: The `HOST:PORT` of a `redpoll proxy` that leads to the manager.
    """
    return ManagerSession(endpoint(url, ca, via))


def connect_worker(
    url: _Path, *, timeout: float | None = None, ca: _Path | None = None, via: str | None = None
) -> "WorkerSession":
    """Connects to a worker that was started with `--listen`, without a manager.

    If another user has the worker, the call waits for up to `timeout` seconds. `ca` and `via` are
    as for `redpoll.connect_manager`.
    """
    seconds = _checks.seconds("timeout", timeout)
    return WorkerSession(_native.WorkerSession(endpoint(url, ca, via), seconds))


class ManagerSession:
    """A connection to a manager, as `redpoll.connect_manager` returns it.

    Threads can share a session. If the connection is lost, the session connects again.
    """

    def __init__(self, endpoint: _native.Endpoint) -> None:
        self._address = str(endpoint)
        self._open: _native.ManagerSession | None = _native.ManagerSession(endpoint)

    @property
    def _native(self) -> _native.ManagerSession:
        if self._open is None:
            raise BadValue("the session is closed")
        return self._open

    def request(
        self,
        kind: str | None = None,
        priority: int = 1,
        *,
        timeout: float | None = None,
        lease_timeout: float | None = None,
    ) -> "WorkerSession":
        """Waits for a worker, and leases it until the returned session is closed.

        Args:
            kind: A kind of worker, or one worker's name. By default any worker will do.
            priority: Requests with a higher priority are served first. Among equal priorities, the
                oldest request is served first.
            timeout: The seconds after which the wait ends with `Timeout`.
            lease_timeout: The seconds after which the lease ends with `Timeout`.
        """
        lease = _functions.lease_options(kind, priority, timeout, lease_timeout)
        return WorkerSession(self._native.request(lease))

    def request_and_run(
        self,
        kind: str | None,
        function: Callable[["WorkerSession"], _Result],
        priority: int = 1,
        *,
        timeout: float | None = None,
        lease_timeout: float | None = None,
        retries: int = 2,
    ) -> _Result:
        """Leases a worker as `request` does, and returns `function(worker)`.

        If the worker is lost, `function` is called again with another worker, up to `retries`
        times.
        """

        def attempt(leased: _native.WorkerSession) -> _Result:
            with WorkerSession(leased) as worker:
                return function(worker)

        lease = _functions.lease_options(kind, priority, timeout, lease_timeout)
        tries = min(_checks.count("retries", retries), 2**32 - 1)
        return self._native.request_and_run(lease, tries, attempt)

    def summary(self) -> dict[str, Any]:
        """Returns the fleet's state as a dict of plain data.

        It has the `workers`, the `leases`, the `waiting` requests and the `offline` names.
        """
        summary: dict[str, Any] = json.loads(self._native.summary())
        return summary

    def close(self) -> None:
        """Closes the connection, once its leases have ended."""
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ManagerSession {self._address}>"


class _Functions:
    """The functions of a worker, or of one module on it."""

    def __init__(self, session: _native.WorkerSession, module: _native.Module | None) -> None:
        self._session, self._module = session, module

    def get_function(self, name: str, *, timeout: float | None = None) -> Callable[..., Any]:
        """Returns a callable that runs the function `name` on the worker.

        The function's working directory is the lease's scratch folder. A call that fails raises
        `RemoteError`. A call that takes over `timeout` seconds raises `Timeout`, and the worker
        ends the function's process and every process that it has started.
        """
        return self._callable(name, _functions.call_options(timeout))

    def time_evaluator(
        self,
        name: str,
        device: Device | str | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        cooldown_interval_ms: float = 0,
        *,
        timeout: float | None = None,
    ) -> Callable[..., Measurement]:
        """Returns a callable that times the function `name` on the worker.

        The callable takes the function's arguments, and returns a `Measurement`. It first makes one
        warm-up call that is not counted. It then takes `repeat` results, each the mean of `number`
        calls, or of as many calls as fill `min_repeat_ms`.
        """
        options = _functions.timing_options(
            device, number, repeat, min_repeat_ms, cooldown_interval_ms, timeout
        )
        if device is not None:
            self._session.check_device(str(device))
        return self._callable(name, options)

    def _callable(self, name: str, options: _native.CallOptions) -> Callable[..., Any]:
        found = self._session.find(_checks.text("a function's name", name), self._module)
        invoke = self._session.invoke

        def function(*positional: Any, **named: Any) -> Any:
            return invoke(found, options, positional, named)

        function.__name__ = function.__qualname__ = name
        return function

    def __reduce__(self) -> NoReturn:
        raise TypeError("a lease stays in the process that has it")


class RemoteModule(_Functions):
    """A Python file or a shared library that `WorkerSession.load_module` has loaded on a worker.

    The module lasts as long as the lease.
    """


class WorkerSession(_Functions):
    """A leased worker, as `ManagerSession.request` and `redpoll.connect_worker` return it.

    The worker does one thing at a time, so threads that share a session take turns. Each lease has
    a scratch folder on the worker, which holds the files that you upload.
    """

    def __init__(self, session: _native.WorkerSession) -> None:
        super().__init__(session, None)
        profile = json.loads(session.profile())
        self.name: str = profile["name"]
        """The worker's name."""
        self.kind: str = profile["kind"]
        """The worker's kind: a label that similar devices share."""
        self.cores: int = profile["cores"]
        """How many cores the worker has."""
        self.memory: int = profile["memory"]
        """The worker's memory, in bytes."""
        self.functions: list[str] = profile["functions"]
        """The names of the functions in the worker's app."""
        self._devices: list[str] = profile["devices"]

    @property
    def devices(self) -> list[Device]:
        """The worker's hardware."""
        return [parse_device(name) for name in self._devices]

    def device(self, name: str | Device, index: int | None = None) -> Device:
        """Returns the worker's device of that name and index.

        If the worker has no such device, the error lists the devices that it has.
        """
        found = parse_device(name, index)
        self._session.check_device(str(found))
        return found

    def upload(self, source: _Path | bytes | bytearray, target: _Path | None = None) -> None:
        """Copies a file or bytes to `target` in the scratch folder.

        For a file, `target` is the file's name by default. Bytes need a `target`.
        """
        name = _checks.path("target", target)
        if not isinstance(source, bytes | bytearray):
            self._session.upload(os.fspath(source), name)
        elif name is None:
            raise TypeError("an upload of bytes needs a target")
        else:
            self._session.upload_bytes(source, name)

    @overload
    def download(self, name: _Path) -> bytes: ...
    @overload
    def download(self, name: _Path, to: _Path) -> None: ...
    def download(self, name: _Path, to: _Path | None = None) -> bytes | None:
        """Returns the bytes of a file in the scratch folder, or streams them into the file `to`."""
        if to is None:
            return self._session.download(os.fspath(name))
        self._session.download_to(os.fspath(name), os.fspath(to))
        return None

    def listdir(self, folder: _Path = ".") -> list[str]:
        """Returns the sorted names in the scratch folder, or in a folder within it."""
        return self._session.listdir(os.fspath(folder))

    def remove(self, name: _Path) -> None:
        """Removes a file in the scratch folder, or a folder with all that it holds."""
        self._session.remove(os.fspath(name))

    def load_module(self, name: _Path) -> RemoteModule:
        """Loads an uploaded Python file or shared library, if the worker has `--allow-code`."""
        return RemoteModule(self._session, self._session.load_module(os.fspath(name)))

    def close(self) -> None:
        """Ends the lease. The worker deletes the scratch folder, and drops the loaded modules."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<WorkerSession {self.name!r}>"
