"""Scarlet's `Mapper` and `Federator`, on Redpoll's stores.

The environment names the Redis server: `REDIS_HOST`, `REDIS_PORT` and `REDIS_AUTH_TOKEN`, or else
`REDIS_DB_HOST`, `REDIS_DB_PORT` and `REDIS_DB_PWD`. Without a host, the store is `./.redpoll`.
`NODE_ADDRESS` is the device's key, and `SCARLET_DATA_EXPIRY` is the seconds after which values
expire.

As in Scarlet, a method returns a failure and does not raise it: `ok` is False, and `error` is the
exception. Redpoll never reads the pickles that Scarlet has stored.
"""

import functools
import operator
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import numpy as np

import redpoll
from redpoll._mapper import Op

__all__ = ["Federator", "Mapper"]

_Operation = Callable[[Any, Any], Any]
_NAMES: dict[_Operation, Op] = {
    operator.add: "sum",
    operator.mul: "mul",
    np.maximum: "max",
    np.minimum: "min",
}


def _setting(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _store() -> str | None:
    if not (host := _setting("REDIS_HOST", "REDIS_DB_HOST").strip()):
        return None
    host = f"[{host}]" if host.count(":") > 1 and "[" not in host else host
    port = _setting("REDIS_PORT", "REDIS_DB_PORT").strip() or 6379
    password = quote(_setting("REDIS_AUTH_TOKEN", "REDIS_DB_PWD"), safe="")
    return f"redis://:{password}@{host}:{port}"


def _expiry() -> float | None:
    given = _setting("SCARLET_DATA_EXPIRY")
    try:
        return float(given or 0) or None
    except ValueError:
        raise redpoll.BadValue(f"SCARLET_DATA_EXPIRY must be seconds, not {given!r}") from None


def _attempt(work: Callable[[], Any], otherwise: Any) -> tuple[Any, bool, Exception | None]:
    try:
        return work(), True, None
    except (redpoll.Error, OSError, TypeError) as error:
        return otherwise, False, error


class Mapper:
    """Shares values between the devices that use the same `scarletName`."""

    SUM = staticmethod(operator.add)
    """The `op` that adds values."""
    MUL = staticmethod(operator.mul)
    """The `op` that multiplies values."""
    MAX = staticmethod(np.maximum)
    """The `op` that takes the maximum of each element."""
    MIN = staticmethod(np.minimum)
    """The `op` that takes the minimum of each element."""

    # The key that reductions leave out.
    _result_key: str | None = None

    def __init__(self, scarletName: str, description: str = "") -> None:
        self.scarletName, self.description = scarletName, description
        self.opArray = list(_NAMES)
        self._open = functools.partial(redpoll.Mapper, scarletName, _store(), ttl=_expiry())
        self._mapper = self._open()
        self._registered: dict[str, redpoll.Mapper] = {}
        self.key = _setting("NODE_ADDRESS") or self._mapper.key

    def refresh(self) -> None:
        """Frees the space of expired values. Every call sees the current keys without this."""
        _attempt(self._mapper.refresh, None)

    def _registerNewKey(self, key: str) -> bool:
        """Whether `key` is now this device's: the store works, and no live device has it."""
        if (key := str(key)) not in self._registered:
            holder, ok, _ = _attempt(lambda: self._open(key), None)
            if ok:
                self._registered[key] = holder
        return key in self._registered

    def Map(self, modelLocal: Any, key: str) -> tuple[list[bool], bool, Exception | None]:
        """Publishes `modelLocal` under `key`, and returns `(chunks, ok, error)`.

        A value is stored whole or not at all, so it counts as one chunk.
        """
        _, ok, error = _attempt(lambda: self._mapper.map(modelLocal, str(key)), None)
        return [ok], ok, error

    def AllGather(self, modelLocal: Any = None) -> tuple[dict[str, Any], bool, Exception | None]:
        """Returns `(values, ok, error)`, where `values` has every value by its key.

        `modelLocal` never stands in for a missing value.
        """
        return _attempt(self._mapper.all_gather, {})

    def Reduce(self, modelLocal: Any, op: _Operation) -> tuple[Any, bool, Exception | None]:
        """Combines `modelLocal` and all values with `op`, and returns `(value, ok, error)`.

        After a failure, `value` is None.
        """
        return _attempt(lambda: self._reduce(modelLocal, op), None)

    def _reduce(self, local: Any, op: _Operation) -> Any:
        if op not in self.opArray:
            raise redpoll.BadValue(f"op must be Mapper.SUM, MUL, MAX or MIN, not {op!r}")
        try:
            return self._mapper._native.reduce(_NAMES[op], local, self._result_key)
        except redpoll.BadUpdate as misfit:
            # Scarlet's scripts count on NumPy's promotion, as of float32 values added to np.zeros.
            gathered = self._mapper.all_gather()
            values = [local, *(x for key, x in gathered.items() if key != self._result_key)]
            if not all(isinstance(x, np.ndarray | np.number | int | float) for x in values):
                raise
            if len({np.shape(x) for x in values} - {()}) > 1:
                raise misfit from None
            return functools.reduce(op, values)

    def resetAll(self, modelLocal: Any) -> tuple[list[bool], Exception | None]:
        """Publishes `modelLocal` under every key. Returns a True for each key, and any error."""
        keys, _, error = _attempt(lambda: self._mapper.reset_all(modelLocal), [])
        return [True] * len(keys), error

    def clearAll(self) -> tuple[list[bool], Exception | None]:
        """Removes every value. Returns a True for each removed value, and any error."""
        keys, _, _ = _attempt(self._mapper.keys, [])
        _, ok, error = _attempt(self._mapper.clear, None)
        return [ok] * len(keys), error

    def performOperation(self, a: Any, b: Any, op: _Operation) -> Any:
        """Returns `op(a, b)`, or None if `op` is not one of `opArray`."""
        return op(a, b) if op in self.opArray else None


class Federator(Mapper):
    """A Mapper that reduces its values with `op`, and publishes the result under `global`."""

    _result_key = "global"

    def __init__(self, name: str, op: _Operation) -> None:
        super().__init__(name)
        self.op = op

    def Aggregate(self, modelLocal: Any) -> tuple[Any, bool, Exception | None]:
        """Combines `modelLocal` and all values, publishes the result, and returns it.

        The return value is `(value, ok, error)`. Later reductions leave the published result out.
        """
        value, ok, error = self.Reduce(modelLocal, self.op)
        if ok:
            _, ok, error = self.Map(value, "global")
        return value, ok, error
