"""Finds the class of a named tuple again, so that an optax state comes back as it was.

A value only names the class, and none of the class's code runs. A class that this process lacks
gets a stand-in with the same name and fields.
"""

import collections
import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any, cast

# The class that this process last used under each name and list of fields.
_known: dict[tuple[str, str], type] = {}
_MAX_FIELDS = 1024
# Type checkers take `namedtuple` only with fields that are spelt out.
_make_class: Any = collections.namedtuple


def _name(kind: type) -> str:
    # A top-level module is left out, since an app's module name depends on how it was started.
    return f"{kind.__module__}:{kind.__name__}" if "." in kind.__module__ else kind.__name__


def describe(value: tuple[Any, ...]) -> tuple[str, tuple[str, ...]] | None:
    """The name of a named tuple's class, and its fields; None for any other tuple."""
    kind = type(value)
    fields = getattr(kind, "_fields", None)
    if not isinstance(fields, tuple) or len(fields) != len(value):
        return None
    if (name := vars(kind).get("_stands_for")) is None:
        name = _name(kind)
        _known[name, ",".join(fields)] = kind
    return name, fields


def maker(name: str, fields: str, is_own_state: bool) -> Callable[[tuple[Any, ...]], Any]:
    """A function that turns a plain tuple into a named one of the class `name`."""
    kind = _known.get((name, fields)) or _find(name, fields)
    if kind is None and is_own_state and name.startswith("optax."):
        # A hook may import optax after its state has been read. No other module is ever imported,
        # since the name may have come from a peer.
        with contextlib.suppress(ImportError):
            importlib.import_module("optax")
        kind = _find(name, fields)
    kind = kind or _stand_in(name, fields)
    return tuple if kind is None else functools.partial(tuple.__new__, kind)


def _unpickled(name: str, fields: str, items: tuple[Any, ...]) -> Any:
    return maker(name, fields, False)(items)


def _find(name: str, fields: str) -> type | None:
    """The newest class with this name and these fields. One from the named module is preferred."""
    kinds: list[type] = [tuple]
    for kind in kinds:
        kinds.extend(type.__subclasses__(kind))
    fitting = [
        kind
        for kind in reversed(kinds)
        if kind.__name__ == name.rpartition(":")[2]
        and getattr(kind, "_fields", None) == tuple(filter(None, fields.split(",")))
        and "_stands_for" not in vars(kind)
    ]
    if exact := [kind for kind in fitting if _name(kind) == name]:
        _known[name, fields] = exact[0]
    return next(iter(exact or fitting), None)


@functools.lru_cache(maxsize=1024)
def _stand_in(name: str, fields: str) -> type | None:
    names = [field for field in fields.split(",") if field]
    if len(names) > _MAX_FIELDS:
        return None
    try:
        kind = _make_class(name.rpartition(":")[2], names, rename=True)
    except (ValueError, SyntaxError):
        return None
    kind._stands_for = name
    kind.__reduce__ = lambda self: (_unpickled, (name, fields, tuple(self)))
    return cast(type, kind)
