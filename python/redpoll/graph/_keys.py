"""Flattens nested lists of keys, and nests their results in the same way."""

from collections.abc import Iterator
from typing import Any


def flat(keys: Any) -> list[Any]:
    if not isinstance(keys, list):
        return [keys]
    found = []
    for key in keys:
        if isinstance(key, list):
            found += flat(key)
        else:
            found.append(key)
    return found


def nested(keys: Any, results: Iterator[Any]) -> Any:
    """The `results` of `flat(keys)`, with a tuple for each list."""
    if not isinstance(keys, list):
        return next(results)
    return tuple([nested(key, results) for key in keys])
