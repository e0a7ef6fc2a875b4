"""Gives a script's pickled functions and classes their names back, in a worker and its children.

`pickle` sends a function or a class by its name. A worker has not run the script, so those names
are put into its modules. A child that `multiprocessing` starts afresh gets the worker's pickle.
"""

import contextlib
import functools
import importlib.util
import io
import multiprocessing.spawn
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

# A larger pickle is kept for child processes in a file, and not in the worker's memory.
_MOST_IN_MEMORY = 1 << 20

# The names that a pickle defines in each module.
_Names = dict[str, list[str]]


def load(pickled: bytes, folder: Path) -> dict[str, Callable[..., Any]]:
    """The hooks that `_pickling.dumps` was given. `folder` is private to this process."""
    hooks, names = _unpickle(pickled)
    kept: bytes | Path = pickled
    if len(pickled) > _MOST_IN_MEMORY:
        file = folder.absolute() / "definitions"
        try:
            file.write_bytes(pickled)
            kept = file
        except OSError:
            # On a full disk, memory will do.
            with contextlib.suppress(OSError):
                file.unlink()
    _pass_to_children(kept, names)
    return hooks


def _unpickle(pickled: bytes) -> tuple[dict[str, Callable[..., Any]], _Names]:
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    hooks, definitions = unpickler.load(), unpickler.load()
    names: _Names = {}
    for module_name, name, definition in definitions:
        if "." in name:
            # cloudpickle names an inner class as if it were an outer one.
            definition.__qualname__ = name
        elif (module := _module(module_name)) is not None:
            setattr(module, name, definition)
            names.setdefault(module_name, []).append(name)
    return hooks, names


class _ScriptModule(ModuleType):
    """Holds the definitions of a module that this process can't import."""


def _module(name: str) -> ModuleType | None:
    """The module to put a definition in; None if an importable module has that name."""
    found = sys.modules.get(name)
    if found is not None:
        return found if isinstance(found, _ScriptModule) or found.__name__ == "__main__" else None
    package = name.rpartition(".")[0]
    if _module(package) is None if package else importlib.util.find_spec(name) is not None:
        return None
    return sys.modules.setdefault(name, _ScriptModule(name))


class _Call:
    """An object that calls `function(*arguments)` when it is unpickled."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _pass_to_children(kept: bytes | Path, names: _Names) -> None:
    """Adds to what a child unpickles first under the start methods `spawn` and `forkserver`."""
    original = multiprocessing.spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        # The child may need the path to find Redpoll.
        path = _Call(multiprocessing.spawn.prepare, {"sys_path": data["sys_path"]})
        return {**data, "redpoll": [path, _Call(_start_child, kept, names)]}

    multiprocessing.spawn.get_preparation_data = get_preparation_data


def _start_child(kept: bytes | Path, names: _Names) -> None:
    """Unpickles when a name is first asked for: a child that needs none imports nothing more."""

    def find(module: ModuleType, name: str) -> Any:
        if any(name in defined for defined in names.values()):
            _unpickle(kept if isinstance(kept, bytes) else kept.read_bytes())
        if name not in vars(module):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return vars(module)[name]

    for module_name, defined in names.items():
        if (module := _module(module_name)) is not None:
            for name in defined:
                # A fork server has a `main` of its own.
                vars(module).pop(name, None)
            vars(module)["__getattr__"] = functools.partial(find, module)
    _pass_to_children(kept, names)
