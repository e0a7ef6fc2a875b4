"""Acts when a hook imports a module, before the hook can use it."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType

import numpy as np

Actions = Mapping[str, Callable[[ModuleType], None]]


@contextlib.contextmanager
def on_import(actions: Actions) -> Iterator[None]:
    """Calls each action with its module: now if that is imported, or else once the block has."""
    awaited = {}
    for name, action in actions.items():
        if (module := sys.modules.get(name)) is None:
            awaited[name] = action
        else:
            action(module)
    watcher = _Watcher(awaited)
    if awaited:
        sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        awaited.clear()
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(watcher)


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                # The import itself must not use up the hook's random numbers.
                states = random.getstate(), np.random.get_state(legacy=False)
                execute(module)
                random.setstate(states[0])
                np.random.set_state(states[1])
                if name in self._actions:
                    self._actions[name](module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
