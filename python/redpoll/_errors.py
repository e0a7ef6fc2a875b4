"""Redpoll's exceptions. The system's own refusals, such as a full disk, are `OSError`s."""

import os
import traceback
from collections.abc import Sequence
from pathlib import Path


class Error(Exception):
    """The base class of Redpoll's exceptions."""

    __module__ = "redpoll"

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class BadValue(Error, ValueError):
    """A setting or a value breaks a rule, or a round has no result."""

    __module__ = "redpoll"


class BadUpdate(BadValue):
    """An update was refused, or a value does not fit the others in a reduction.

    After a refused update, the round stays as it was.

    Attributes:
        peer (str): Who sent the update or the value: a peer's name, a file's path, an index in a
            list, or a Mapper's key.
        tensor (str | None): The name of the tensor at fault, if there is one.
        cause (str): What is wrong.
    """

    __module__ = "redpoll"

    def __init__(self, message: str, peer: str, tensor: str | None, cause: str) -> None:
        super().__init__(message, peer, tensor, cause)
        self.peer = peer
        self.tensor = tensor
        self.cause = cause


class BadFile(BadValue):
    """A file is damaged, or is not what it should be.

    Attributes:
        path (pathlib.Path): The file's path.
    """

    __module__ = "redpoll"

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message, path)
        self.path = path


class RunError(Error, RuntimeError):
    """A run can't go on. The rounds that it has committed are still there."""

    __module__ = "redpoll"


class CannotResume(RunError, BadValue):
    """The folder holds a run with another seed, strategy, model layout or privacy terms."""

    __module__ = "redpoll"


class RoundFailed(RunError):
    """A round, or another call to the clients, ended without a quorum.

    Attributes:
        round (int): The round's number.
        failures (dict[str, str]): The cause for each client that failed.
    """

    __module__ = "redpoll"

    def __init__(self, message: str, round: int, failures: dict[str, str]) -> None:
        super().__init__(message, round, failures)
        self.round = round
        self.failures = failures


class BudgetSpent(RunError):
    """One more release would exceed a privacy budget.

    That budget is the run's own, or the budget of workers that the run needs.
    """

    __module__ = "redpoll"


class SafeError(Error):
    """Raise this in a hook to tell the run what is wrong. A worker sends this exception's text.

    For other exceptions, a worker sends only the type, since their text may hold private data.
    """

    __module__ = "redpoll"


class StoreError(Error, OSError):
    """A store is down, full, or has lost or damaged a value."""

    __module__ = "redpoll"


class KeyInUse(Error):
    """Another live device has registered this Mapper key.

    Attributes:
        key (str): The key that is in use.
    """

    __module__ = "redpoll"

    def __init__(self, message: str, key: str) -> None:
        super().__init__(message, key)
        self.key = key


class MissingKey(Error, KeyError):
    """A Mapper's key has no value, or its value has expired."""

    __module__ = "redpoll"


class Timeout(Error, TimeoutError):
    """A wait for peers, a wait for a worker, a lease or a call has run out of time.

    Attributes:
        arrived (list[str]): After `Mapper.all_reduce`, the keys of the peers that reached the step.
    """

    __module__ = "redpoll"

    def __init__(self, message: str, arrived: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.arrived = list(arrived)


class FleetError(Error):
    """Something has gone wrong with a manager or a worker."""

    __module__ = "redpoll"


class CannotConnect(FleetError, ConnectionError):
    """A manager or a worker can't be reached, or its certificate is not trusted."""

    __module__ = "redpoll"


class AccessDenied(FleetError, PermissionError):
    """The token or the worker does not allow the request."""

    __module__ = "redpoll"


class WorkerLost(FleetError, ConnectionError):
    """The session's worker is gone, or the connection to that worker is lost."""

    __module__ = "redpoll"


class RemoteError(Error):
    """A function has raised an exception on a worker.

    The message holds as much of that exception as the worker sends.

    Attributes:
        type (str): The name of the exception's class, such as `"KeyError"`.
    """

    __module__ = "redpoll"

    def __init__(self, message: str, type: str) -> None:
        super().__init__(message, type)
        self.type = type


class WorkerCrashed(RemoteError):
    """The process that ran a function has ended. The worker keeps serving, with a new process."""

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
