"""Checks of arguments' types, with errors that name the argument. Rust checks most ranges."""

import numbers
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from redpoll._errors import BadValue

_Checked = TypeVar("_Checked")


def optional(check: Callable[[str, Any], _Checked], name: str, value: Any) -> _Checked | None:
    return None if value is None else check(name, value)


def count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    whole = operator.index(value)
    if not least <= whole < 2**64:
        raise BadValue(f"{name} must be at least {least} and below 2**64, not {whole}")
    return whole


def number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise BadValue(f"{name} is too large for a float: give less than 1e308") from None


def seconds(name: str, value: Any) -> float | None:
    return optional(number, name, value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    return value


def path(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}")
    return None if value is None else os.fspath(value)


def store(given: Any) -> str:
    if given is not None and not isinstance(given, str | os.PathLike):
        # The message leaves out the value, which may hold a password.
        raise TypeError(f"store must be a URL or a path, not {type(given).__name__}")
    return ".redpoll" if given is None else os.fsdecode(given)


def buffers(given: str | Iterable[str | int] | None) -> list[str]:
    return [given] if isinstance(given, str) else [] if given is None else list(map(str, given))


def names(clients: Iterable[object]) -> list[str]:
    return [text("a client's name", name) for name in clients]
