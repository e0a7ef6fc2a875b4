"""Saves what a loop's rounds have changed as plain values, and puts that back in a new process.

The changes are made in place, so that whoever else holds one of the objects sees them. Nothing is
pickled: a snapshot can name only the types that are listed here.
"""

import collections
import hashlib
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Array
from flwr.common import Parameters

from redpoll.compat._flower_objects import GENERATORS, MAPPINGS, PLAIN, SEQUENCES, LoopObjects

_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (*MAPPINGS, *SEQUENCES)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}


class _CannotSave(Exception):
    pass


class LoopState:
    """The objects of a loop, and what they held before its first round."""

    def __init__(self, roots: dict[str, Any], project: Path) -> None:
        self._objects = objects = LoopObjects(roots, project)
        self._entries = {name: entries.read() for name, (_, entries) in objects.entries.items()}
        self._wholes = {path: _summary(value) for path, value in objects.wholes.items()}

    @property
    def opaque(self) -> list[str]:
        """The paths of the objects whose changes no snapshot can see."""
        return self._objects.opaque

    def snapshot(self) -> tuple[dict[str, Any], list[str]]:
        """The changes, and the paths of those that had to be left out."""
        writer, entries = _Writer(self._objects), {}
        for name, (owner, holder) in self._objects.entries.items():
            before, now, changes = self._entries[name], holder.read(), []
            for key, value in now.items():
                if key not in before or not _is_same(before[key], value):
                    was = before.get(key)
                    change = key, value, was if type(was) in PLAIN else None
                    changes += writer.attempt(holder.path_of(owner, key).lstrip("."), change)
            has_same_keys = list(before) == list(now)
            keys = [] if has_same_keys else writer.attempt(owner, list(now))
            if changes or keys:
                entries[name] = changes, keys
        wholes, unchanged_arrays = {}, {}
        for path, value in self._objects.wholes.items():
            first, last = self._wholes[path], _summary(value)
            if len(first) != len(last) or not all(map(_is_same, first, last)):
                for saved in writer.attempt(path, value, _contents):
                    wholes[path] = saved
            elif isinstance(value, np.ndarray):
                unchanged_arrays[path] = first
        parts = {"entries": entries, "wholes": wholes, "unchanged arrays": unchanged_arrays}
        return {**parts, "table": writer.table}, writer.left_out

    def other_arrays(self, snapshot: dict[str, Any]) -> list[str]:
        """The paths of the arrays that no round has changed, but whose first values now differ."""
        then = snapshot["unchanged arrays"]
        return [path for path in then if self._wholes.get(path, then[path]) != then[path]]

    def restore(self, snapshot: dict[str, Any]) -> list[str]:
        """Applies `snapshot`. Gives the paths of the restored values whose first value has changed.

        Raises:
            KeyError: The project no longer has that path.
        """
        reader, overruled = _Reader(self._objects, snapshot["table"]), []
        for name, (changes, keys) in snapshot["entries"].items():
            owner, holder = self._objects.entries[name]
            now = holder.read()
            for key, value, was in map(reader.read, changes):
                if was is not None and not _is_same(was, self._entries[name].get(key)):
                    overruled.append(holder.path_of(owner, key).lstrip("."))
                now[key] = value
            order = reader.read(keys[0]) if keys else list(now)
            holder.write({key: now[key] for key in order if key in now})
        for path, saved in snapshot["wholes"].items():
            _fill(self._objects.wholes[path], reader.read(saved))
        return overruled


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in PLAIN and bool(a == b))


def _summary(whole: Any) -> list[Any]:
    """Enough of a sequence, an array or a generator to tell whether it has changed."""
    if isinstance(whole, np.ndarray):
        return [str(whole.shape), hashlib.sha256(whole.tobytes()).digest()]
    # A generator's state is small, so it counts as changed and is always saved.
    return [object()] if isinstance(whole, GENERATORS) else list(whole)


def _contents(whole: Any) -> Any:
    if isinstance(whole, random.Random):
        return whole.getstate()
    if isinstance(whole, np.random.RandomState):
        return whole.get_state(legacy=False)
    if isinstance(whole, np.random.Generator):
        # `spawn` follows from a count that can't be set.
        if getattr(whole.bit_generator.seed_seq, "n_children_spawned", 0):
            raise _CannotSave
        return whole.bit_generator.state
    if isinstance(whole, set) and list(set(list(whole))) != list(whole):
        # The set would be restored in another order, which changes what is drawn from it.
        raise _CannotSave
    return whole.copy(order="K") if isinstance(whole, np.ndarray) else list(whole)


def _fill(whole: Any, contents: Any) -> None:
    if isinstance(whole, random.Random):
        whole.setstate(contents)
    elif isinstance(whole, np.random.RandomState):
        whole.set_state(contents)
    elif isinstance(whole, np.random.Generator):
        whole.bit_generator.state = contents
    elif isinstance(whole, np.ndarray):
        whole[...] = contents
    else:
        whole.clear()
        (whole.update if isinstance(whole, set) else whole.extend)(contents)


def _address_of_owner(array: Any) -> int:
    while isinstance(array.base, np.ndarray):
        array = array.base
    storage = getattr(array.base, "untyped_storage", None)
    return int(storage().data_ptr() if storage else array.ctypes.data)


class _Writer:
    """Writes a plain value as itself, and any other as a row of `table`, to keep its identity."""

    def __init__(self, known: LoopObjects) -> None:
        self.table: list[Any] = []
        self.left_out: list[str] = []
        self._known = known
        # Holding each object keeps its id from being used again.
        self._rows: dict[int, tuple[int, Any]] = {}
        # The arrays seen so far, by the address of the memory that they are views of.
        self._views = collections.defaultdict[int, list[Any]](list)
        for whole in known.wholes.values():
            if isinstance(whole, np.ndarray):
                self._views[_address_of_owner(whole)].append(whole)

    def attempt(
        self, path: str, value: Any, part: Callable[[Any], Any] = lambda it: it
    ) -> list[Any]:
        """A list with the written `part` of `value`, or an empty one if that can't be written."""
        size = len(self.table)
        try:
            return [self._write(part(value))]
        except (_CannotSave, RecursionError):
            del self.table[size:]
            self._rows = {key: row for key, row in self._rows.items() if row[0] < size}
            self.left_out.append(path)
            return []

    def _write(self, value: Any) -> Any:
        if type(value) in PLAIN and not (type(value) is int and abs(value) >= 2**63):
            return value
        if id(value) not in self._rows:
            index = len(self.table)
            self._rows[id(value)] = index, value
            self.table.append(None)
            self.table[index] = self._row(value)
        return [self._rows[id(value)][0]]

    def _array(self, array: Any) -> bytes:
        """The array's bytes. A view of another array is refused: it would come back as a copy."""
        views = self._views[_address_of_owner(array)]
        if any(it is not array and np.may_share_memory(array, it) for it in views):
            raise _CannotSave
        views.append(array)
        return bytes(Array(array).data)

    def _row(self, value: Any) -> tuple[Any, ...]:
        kind, torch = type(value), sys.modules.get("torch")
        if id(value) in self._known.paths:
            return "known", self._known.paths[id(value)]
        if kind is int:
            return "int", hex(value)
        if kind is tuple:
            return "tuple", [self._write(item) for item in value]
        if kind is Array:
            return "Array", value.dtype, tuple(value.shape), value.stype, value.data
        if kind is Parameters:
            return "Parameters", self._write(value.tensors), value.tensor_type
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return "ndarray" if kind is np.ndarray else "scalar", self._array(np.asarray(value))
        if torch and kind is torch.Tensor and value.is_cpu and not value.requires_grad:
            try:
                return "tensor", self._array(value.numpy())
            except (TypeError, RuntimeError):
                raise _CannotSave from None
        if kind in SEQUENCES:
            items = [self._write(item) for item in _contents(value)]
            return kind.__name__, getattr(value, "maxlen", None), items
        factory = getattr(value, "default_factory", None) if kind in MAPPINGS else None
        if kind in MAPPINGS and (factory is None or factory in _FACTORIES.values()):
            items = [(self._write(key), self._write(item)) for key, item in value.items()]
            return kind.__name__, factory and factory.__name__, items
        raise _CannotSave


class _Reader:
    def __init__(self, known: LoopObjects, table: list[Any]) -> None:
        self._known, self._table = known, table
        self._made: dict[int, Any] = {}

    def read(self, written: Any) -> Any:
        if not isinstance(written, list):
            return written
        [index] = written
        if index not in self._made:
            self._made[index] = self._make(index, *self._table[index])
        return self._made[index]

    def _make(self, index: int, kind: str, *fields: Any) -> Any:
        if kind == "known":
            return self._known.by_path[fields[0]]
        if kind == "int":
            return int(fields[0], 16)
        if kind == "tuple":
            return tuple(map(self.read, fields[0]))
        if kind == "Array":
            return Array(*fields)
        if kind == "Parameters":
            return Parameters(self.read(fields[0]), fields[1])
        if kind in ("ndarray", "scalar", "tensor"):
            array = Array("", (), "numpy.ndarray", fields[0]).numpy()
            if kind == "tensor":
                import torch

                return torch.from_numpy(array)
            return array if kind == "ndarray" else array[()]
        option, items = fields
        # The container is registered before its items are read, since they may refer back to it.
        made = self._made[index] = _CONTAINERS[kind]()
        if isinstance(made, collections.deque):
            made = self._made[index] = collections.deque(maxlen=option)
        if isinstance(made, collections.defaultdict):
            made.default_factory = option and _FACTORIES[option]
        if isinstance(made, SEQUENCES):
            _fill(made, [self.read(item) for item in items])
        else:
            for key, item in items:
                made[self.read(key)] = self.read(item)
        return made
