"""Redpoll's exceptions. The system's own refusals, such as a full disk, are `OSError`s."""

import os
import traceback
from collections.abc import Sequence
from pathlib import Path


class Error(Exception):
    """The base of Redpoll's exceptions."""

    __module__ = "redpoll"

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class BadValue(Error, ValueError):
    """A setting or a value breaks a rule, or a round has no result."""

    __module__ = "redpoll"


class BadUpdate(BadValue):
    """An update was refused, and the round stays as it was; or a value does not fit a reduction."""

    __module__ = "redpoll"

    def __init__(self, message: str, peer: str, tensor: str | None, cause: str) -> None:
        super().__init__(message, peer, tensor, cause)
        self.peer = peer
        """Who sent it: a peer's name, a file's path, an index in a list, or a Mapper's key."""
        self.tensor = tensor
        """The tensor at fault, if one is."""
        self.cause = cause
        """What is wrong."""


class BadFile(BadValue):
    """A file is damaged, or is not what it should be."""

    __module__ = "redpoll"

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message, path)
        self.path = path


class RunError(Error, RuntimeError):
    """A run can't go on. What it has committed is still there."""

    __module__ = "redpoll"


class CannotResume(RunError, BadValue):
    """The folder holds a run with another seed, strategy or layout, or with other terms."""

    __module__ = "redpoll"


class RoundFailed(RunError):
    """A round, or another call of clients, ended without a quorum."""

    __module__ = "redpoll"

    def __init__(self, message: str, round: int, failures: dict[str, str]) -> None:
        super().__init__(message, round, failures)
        self.round = round
        self.failures = failures
        """Each failed client's cause."""


class BudgetSpent(RunError):
    """One more release would exceed the run's privacy budget, or that of workers which it needs."""

    __module__ = "redpoll"


class SafeError(Error):
    """Raise it in a hook to tell the run what is wrong: a worker sends its text.

    Of other exceptions a worker sends only the type, since their text may hold private data.
    """

    __module__ = "redpoll"


class StoreError(Error, OSError):
    """A store is down, full, or has lost or damaged a value."""

    __module__ = "redpoll"


class KeyInUse(Error):
    """Another live device has registered the key."""

    __module__ = "redpoll"

    def __init__(self, message: str, key: str) -> None:
        super().__init__(message, key)
        self.key = key


class MissingKey(Error, KeyError):
    """The key has no value, or it has expired."""

    __module__ = "redpoll"


class Timeout(Error, TimeoutError):
    """A wait for peers or for a worker, a lease or a call has run out of time."""

    __module__ = "redpoll"

    def __init__(self, message: str, arrived: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.arrived = list(arrived)
        """The keys of the peers that reached the step of `all_reduce`."""


class FleetError(Error):
    """A manager or a worker has trouble."""

    __module__ = "redpoll"


class CannotConnect(FleetError, ConnectionError):
    """A manager or a worker can't be reached, or its certificate is not trusted."""

    __module__ = "redpoll"


class AccessDenied(FleetError, PermissionError):
    """The token, or the worker, does not allow it."""

    __module__ = "redpoll"


class WorkerLost(FleetError, ConnectionError):
    """The session's worker is gone, or the connection to it."""

    __module__ = "redpoll"


class RemoteError(Error):
    """A function has raised an exception. The message is as much of it as its worker sends."""

    __module__ = "redpoll"

    def __init__(self, message: str, type: str) -> None:
        super().__init__(message, type)
        self.type = type
        """The name of the exception's class, such as `KeyError`."""


class WorkerCrashed(RemoteError):
    """A function's process has ended. The worker serves on, with a new one."""

    __module__ = "redpoll"


def describe(error: BaseException) -> str:
    """The traceback of `error`, from where the user's code begins."""
    ours = (os.path.dirname(__file__) + os.sep, "<frozen importlib")
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    if frames is None and isinstance(error, Error):
        return str(error)
    text = "".join(traceback.format_exception(type(error), error, frames))
    return text.encode(errors="backslashreplace").decode()


def public_text(error: BaseException) -> str | None:
    """What a worker may say of `error` beside its type."""
    if isinstance(error, SafeError):
        return str(error).encode(errors="backslashreplace").decode()
    package = error.name if isinstance(error, ModuleNotFoundError) else None
    if package and all(part.isidentifier() for part in package.split(".")):
        return f"{package} is not installed there, and is not among the app's files"
    return None
