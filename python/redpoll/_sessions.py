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
    """Connects to a manager.

    Args:
        url: Its `admin.url` or that of a lease token: the file, or its text.
        ca: The authority to trust, if the URL has no fingerprint; by default the system's.
        via: The `HOST:PORT` of a `redpoll proxy` that leads to it.
    """
    return ManagerSession(endpoint(url, ca, via))


def connect_worker(
    url: _Path, *, timeout: float | None = None, ca: _Path | None = None, via: str | None = None
) -> "WorkerSession":
    """Connects to a worker that listens, and waits up to `timeout` while another has it."""
    seconds = _checks.seconds("timeout", timeout)
    return WorkerSession(_native.WorkerSession(endpoint(url, ca, via), seconds))


class ManagerSession:
    """What `connect_manager` gives. Threads can share it, and it connects again after a loss."""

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
        """Waits for a worker, and leases it until the session is closed.

        Args:
            kind: A kind or a name; by default any worker will do.
            priority: Higher goes first; among equals, the older.
            timeout: The seconds after which the wait ends with `Timeout`.
            lease_timeout: The seconds after which the lease does.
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
        """Gives `function(worker)`. If the worker is lost, it is called again with another."""

        def attempt(leased: _native.WorkerSession) -> _Result:
            with WorkerSession(leased) as worker:
                return function(worker)

        lease = _functions.lease_options(kind, priority, timeout, lease_timeout)
        tries = min(_checks.count("retries", retries), 2**32 - 1)
        return self._native.request_and_run(lease, tries, attempt)

    def summary(self) -> dict[str, Any]:
        """The `workers`, `leases`, `waiting` requests and `offline` names, as plain data."""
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
        """The function called `name`. Its working folder is the scratch folder.

        A call that takes over `timeout` seconds raises `Timeout`, and its process is ended with all
        that it has started. One that fails raises `RemoteError`.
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
        """A function that takes the arguments of `name`, and measures it on the worker.

        After one call that is not counted, each of `repeat` results is the mean of `number` calls,
        or of as many as fill `min_repeat_ms`.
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
    """A file that a worker has loaded. It lasts as long as the lease."""


class WorkerSession(_Functions):
    """A leased worker. It does one thing at a time, so threads that share it take turns."""

    def __init__(self, session: _native.WorkerSession) -> None:
        super().__init__(session, None)
        profile = json.loads(session.profile())
        self.name: str = profile["name"]
        self.kind: str = profile["kind"]
        self.cores: int = profile["cores"]
        self.memory: int = profile["memory"]
        """In bytes."""
        self.functions: list[str] = profile["functions"]
        """The names of its app's functions."""
        self._devices: list[str] = profile["devices"]

    @property
    def devices(self) -> list[Device]:
        """Its hardware."""
        return [parse_device(name) for name in self._devices]

    def device(self, name: str | Device, index: int | None = None) -> Device:
        """That device, or an error which says what the worker has."""
        found = parse_device(name, index)
        self._session.check_device(str(found))
        return found

    def upload(self, source: _Path | bytes | bytearray, target: _Path | None = None) -> None:
        """Copies a file or bytes to `target` in the scratch folder; by default the file's name."""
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
        """Gives the bytes of a file in the scratch folder, or streams them into the file `to`."""
        if to is None:
            return self._session.download(os.fspath(name))
        self._session.download_to(os.fspath(name), os.fspath(to))
        return None

    def listdir(self, folder: _Path = ".") -> list[str]:
        """The names in the scratch folder or in one within it, in order."""
        return self._session.listdir(os.fspath(folder))

    def remove(self, name: _Path) -> None:
        """Removes a file in the scratch folder, or a folder with all that it holds."""
        self._session.remove(os.fspath(name))

    def load_module(self, name: _Path) -> RemoteModule:
        """Loads an uploaded Python file or shared library, if the worker has `--allow-code`."""
        return RemoteModule(self._session, self._session.load_module(os.fspath(name)))

    def close(self) -> None:
        """Ends the lease, and with it the scratch folder and the modules."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<WorkerSession {self.name!r}>"
