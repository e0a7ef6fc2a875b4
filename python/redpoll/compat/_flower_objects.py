"""Finds the objects in which a ServerApp's loop can keep state, and names each by its path.

A resumed ServerApp makes these objects again, so a path such as `strategy.m_t` means the same in
each process.
"""

import collections
import contextlib
import datetime
import dis
import enum
import functools
import importlib.util
import logging
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.common import Parameters
from flwr.server import History, ServerConfig, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.server.client_proxy import ClientProxy
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from redpoll.compat._flower_privacy import code_objects, is_own

PLAIN = (type(None), bool, int, float, str, bytes)
MAPPINGS = (
    *(dict, collections.OrderedDict, collections.Counter, collections.defaultdict),
    *(ArrayRecord, ConfigRecord, MetricRecord, RecordDict),
)
SEQUENCES = (list, set, collections.deque)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)

# Containers beyond this many items in all count as opaque: comparing them each round is too slow.
_MOST_ITEMS = 200_000
_STATELESS = (
    *(range, frozenset, enum.Enum, os.PathLike, datetime.date, logging.Logger, ModuleType),
    *(np.generic, np.dtype, np.ufunc, Array, Grid, ClientProxy),
)
_FLOWERS = (
    *(Strategy, legacy.Strategy, Result, Context, Parameters),
    *(History, ServerConfig, DefaultWorkflow),
)


@dataclass
class Entries:
    """Named values: those of a mapping, an object, a class, a closure or a module."""

    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], None]
    are_keys: bool = False

    def path_of(self, owner: str, key: Any) -> str:
        if self.are_keys:
            return f"{owner}[{key!r}]" if type(key) in PLAIN else f"{owner}[...]"
        return f"{owner}.{key}"


class LoopObjects:
    def __init__(self, roots: dict[str, Any], project: Path) -> None:
        self.by_path: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        """Each object's path, by its `id`."""
        self.entries: dict[str, tuple[str, Entries]] = {"": ("", _of_mapping(roots, False))}
        """Each group of named values and the path of its owner, under a unique name."""
        self.wholes: dict[str, Any] = {}
        """The sequences, arrays and random generators."""
        self.opaque: list[str] = []
        """The objects that may change in ways that can't be seen."""
        self._project, self._items = project, 0
        self._waiting = collections.deque(roots.items())
        while self._waiting:
            path, value = self._waiting.popleft()
            if type(value) not in PLAIN and id(value) not in self.paths:
                path = _unused(path, self.by_path)
                self.by_path[path], self.paths[id(value)] = value, path
                if not self._look_into(path, value):
                    self.opaque.append(path)

    def _look_into(self, path: str, value: Any) -> bool:
        kind = type(value)
        if kind in (*MAPPINGS, *SEQUENCES) or isinstance(value, tuple):
            if self._items + len(value) > _MOST_ITEMS:
                return False
            self._items += len(value)
            if kind in MAPPINGS:
                self._add_entries(path, _of_mapping(value, True))
            else:
                self._follow((f"{path}[{index}]", item) for index, item in enumerate(value))
                self.wholes |= {path: value} if kind in SEQUENCES else {}
        elif kind in GENERATORS or (kind is np.ndarray and not value.dtype.hasobject):
            self.wholes[path] = value
        elif isinstance(value, FunctionType):
            self._look_into_function(path, value)
        elif isinstance(value, type):
            if is_own(value, self._project):
                self._add_entries(path, _of_class(value))
                self._follow((base.__name__, base) for base in value.__bases__)
        elif (parts := _parts_of_callable(value)) is not None:
            self._follow((path, part) for part in parts)
        elif not _is_stateless(value):
            if not self._has_only_attributes(value):
                return False
            self._add_entries(path, _of_mapping(vars(value), False))
            self._follow([(kind.__name__, kind)])
        return True

    def _look_into_function(self, path: str, function: FunctionType) -> None:
        # A decorator's function has the `__module__` of the one that it wraps.
        home = sys.modules.get(function.__globals__.get("__name__", ""))
        is_projects = home is not None and is_own(home, self._project)
        if not is_projects and hasattr(function, "__wrapped__"):
            return self._follow([(path, function.__wrapped__)])
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._add_entries(path, _of_cells(cells))
        if not is_projects:
            return
        self._add_entries(path, _of_mapping(vars(function), False))
        self._follow((path, it) for it in (function.__defaults__, function.__kwdefaults__))
        codes = code_objects(function)
        # A module that is imported inside a function may not be loaded yet, so its first state is
        # unknown, and a snapshot can't restore it.
        imported = {name for code in codes for name in _imports_of(code, self._project)}
        self.opaque.extend(f"the module {name} of {function.__name__}" for name in sorted(imported))
        names = sorted({name for code in codes for name in code.co_names if name[:2] != "__"})
        modules = [function.__globals__]
        # As in `task.best = ...`, where `task` is a module of the project.
        for module in modules:
            self._add_entries(module["__name__"], _of_module(module, names))
            for value in (module.get(name) for name in names):
                is_new = isinstance(value, ModuleType) and not any(
                    vars(value) is m for m in modules
                )
                if is_new and is_own(value, self._project):
                    modules.append(vars(value))

    def _has_only_attributes(self, value: Any) -> bool:
        """Whether all the state of `value` is in its `__dict__`."""
        kinds = type(value).__mro__
        if not (isinstance(value, _FLOWERS) or is_own(kinds[0], self._project)):
            return False
        return hasattr(value, "__dict__") and not any(
            vars(kind).get("__slots__")
            or not (
                kind is object
                or kind.__module__.partition(".")[0] in ("flwr", "abc", "typing")
                or is_own(kind, self._project)
            )
            for kind in kinds
        )

    def _add_entries(self, owner: str, entries: Entries) -> None:
        self.entries[_unused(owner, self.entries)] = owner, entries
        self._follow((entries.path_of(owner, key), it) for key, it in entries.read().items())

    def _follow(self, found: Iterable[tuple[str, Any]]) -> None:
        self._waiting.extend((path, value) for path, value in found if type(value) not in PLAIN)


def _imports_of(code: CodeType, project: Path) -> Iterator[str]:
    """The modules of the project that `code` imports when it runs."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # An import's level, which counts its leading dots, is loaded two instructions before it.
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname != "IMPORT_NAME":
            continue
        package = step.argval.partition(".")[0]
        if level.argval or _is_in_project(package, project):
            yield "." * level.argval + step.argval


def _is_in_project(package: str, project: Path) -> bool:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:
        # The package is loaded, but has no spec, so it comes from no file.
        return False
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(
        it and Path(it).is_relative_to(project) and "site-packages" not in it for it in places
    )


def _unused(path: str, taken: dict[str, Any]) -> str:
    return f"{path}#{len(taken)}" if path in taken else path


def _is_stateless(value: Any) -> bool:
    kind = type(value)
    return (
        isinstance(value, _STATELESS)
        # A client manager's nodes are registered again in each round.
        or kind is SimpleClientManager
        or kind.__module__ == "typing"
        or (kind.__module__, kind.__name__) in (("torch", "device"), ("torch", "dtype"))
        or kind is type(np.mean)
    )


def _parts_of_callable(value: Any) -> list[Any] | None:
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, BuiltinFunctionType):
        return [value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return [value.fget, value.fset] if isinstance(value, property) else None


def _of_mapping(mapping: MutableMapping[Any, Any], are_keys: bool) -> Entries:
    def write(entries: dict[Any, Any]) -> None:
        mapping.clear()
        for key, value in entries.items():
            mapping[key] = value

    return Entries(lambda: dict(mapping), write, are_keys)


def _of_module(module: dict[str, Any], names: list[str]) -> Entries:
    return Entries(lambda: {name: module[name] for name in names if name in module}, module.update)


def _of_class(kind: type) -> Entries:
    def read() -> dict[str, Any]:
        own = vars(kind).items()
        return {key: it for key, it in own if not key.startswith(("__", "_abc_")) or callable(it)}

    def write(entries: dict[str, Any]) -> None:
        for name, value in entries.items():
            setattr(kind, name, value)

    return Entries(read, write)


def _of_cells(cells: dict[str, CellType]) -> Entries:
    def write(entries: dict[str, Any]) -> None:
        for name, value in entries.items():
            cells[name].cell_contents = value

    def read() -> dict[str, Any]:
        found = {}
        for name, cell in cells.items():
            # A variable that has not been assigned yet has an empty cell.
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
        return found

    return Entries(read, write)
