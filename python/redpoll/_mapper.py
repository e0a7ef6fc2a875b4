"""Values that devices share through a directory or Redis."""

import os
import warnings
import weakref
from typing import Any, Literal, Self

from redpoll import _checks, _native
from redpoll._errors import MissingKey

Op = Literal["sum", "mul", "max", "min", "mean"]

_NOTHING: Any = object()


class Mapper:
    """Shares values between devices through a store. Each device publishes under its own key.

    A value is arrays, tensors, numbers, strings, bytes and None, in any nesting of lists, tuples
    and dicts. A reader gets a whole value or an error, and never part of a value. Threads and
    forked processes can share a Mapper.

    Args:
        name: The Mapper's name. Devices that use the same name and store see each other's values.
        store: A directory, a URL such as `redis://host:6379`, or a file that holds a URL. The
            default is `./.redpoll`.
        key: This device's key; by default a new, unique one.
        ttl: The seconds after which the values that this Mapper publishes expire.

    Raises:
        KeyInUse: A live device in another process has `key`. If an older Mapper in this process has
            the key, that Mapper loses it instead, with a warning.
    """

    def __init__(
        self,
        name: str,
        store: str | os.PathLike[str] | None = None,
        key: str | None = None,
        *,
        ttl: float | None = None,
    ) -> None:
        key = _checks.optional(_checks.text, "key", key)
        self._open(
            _checks.text("name", name), _checks.store(store), key, _checks.seconds("ttl", ttl), True
        )
        if self._native.has_displaced():
            message = f"the key {key!r} was in use by another Mapper in this process, which lost it"
            warnings.warn(message, stacklevel=2)

    def _open(
        self, name: str, store: str, key: str | None, ttl: float | None, register: bool
    ) -> None:
        self._native = _native.Mapper(name, store, key, register, ttl)
        self._name, self._ttl = name, ttl
        self._store = store if "://" in store else os.path.abspath(store)
        # At exit too, so that the key is free at once for the next process.
        weakref.finalize(self, self._native.release)

    @property
    def name(self) -> str:
        """The name under which the devices share these values."""
        return self._name

    @property
    def key(self) -> str:
        """This device's key."""
        return self._native.key()

    def map(self, value: Any, key: str | None = None, *, ttl: float | None = None) -> None:
        """Publishes `value` under this device's key, or under `key`, in one atomic step."""
        self._native.map(value, self._key(key), _checks.seconds("ttl", ttl))

    def get(self, key: str | None = None, default: Any = _NOTHING) -> Any:
        """Returns the value of `key`, or by default this device's value.

        Raises:
            MissingKey: The key has no value, and you gave no `default`.
        """
        if found := self._native.get(key := self._key(key)):
            return found[0]
        if default is _NOTHING:
            raise MissingKey(f"{self._name!r} has no value for {key!r}")
        return default

    def keys(self) -> list[str]:
        """Returns the keys that have a value, in byte order."""
        return self._native.keys()

    def all_gather(self) -> dict[str, Any]:
        """Returns a dict of every value by its key, in key order."""
        return self._native.all_gather()

    def reduce(self, op: Op = "sum", initial: Any = None) -> Any:
        """Combines all values element by element, in key order, and returns the result.

        The values are not all held in memory at once. `initial` counts as one more value, ahead of
        the others. If it is a single number, it stands for a value that has this number in every
        element.

        Raises:
            BadUpdate: A value does not fit the others. The error's `peer` is that value's key.
            BadValue: An integer overflows, or there is nothing to reduce.
        """
        return self._native.reduce(_checks.text("op", op), initial, None)

    def all_reduce(
        self,
        value: Any,
        op: Op = "sum",
        *,
        peers: int,
        step: int | None = None,
        timeout: float | None = 60,
    ) -> Any:
        """Waits until `peers` devices have given a value for `step`, and returns the reduction.

        Every device gets the same result. By default, `step` is the one after this Mapper's last
        step. These values are kept apart from the values of `map`, and don't appear in `keys`.

        Raises:
            Timeout: Too few devices came within `timeout` seconds.
        """
        name, peers = _checks.text("op", op), _checks.count("peers", peers, least=1)
        step = _checks.optional(_checks.count, "step", step)
        return self._native.all_reduce(
            value, name, peers, step, _checks.seconds("timeout", timeout)
        )

    def refresh(self) -> list[str]:
        """Frees the space of expired values and abandoned writes, and returns the keys."""
        return self._native.refresh()

    def reset_all(self, value: Any) -> list[str]:
        """Publishes `value` under every key that has a value, and returns those keys."""
        return self._native.reset_all(value)

    def remove(self, key: str | None = None) -> bool:
        """Removes the value of `key`, or this device's value. Returns whether there was one."""
        return self._native.remove(self._key(key))

    def clear(self) -> None:
        """Removes every value, including any that `all_reduce` has left behind."""
        self._native.clear()

    def close(self) -> None:
        """Frees this device's key for another device. The key's value stays."""
        self._native.release()

    def _key(self, key: str | None) -> str:
        return self.key if key is None else _checks.text("key", key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[str, str, str, float | None]:
        return self._name, self._store, self.key, self._ttl

    def __setstate__(self, state: tuple[str, str, str, float | None]) -> None:
        self._open(*state, register=False)

    def __repr__(self) -> str:
        return f"Mapper({self._name!r}, store={self._native.store()!r}, key={self.key!r})"
