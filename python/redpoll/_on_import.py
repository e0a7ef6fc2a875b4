"""Acts when a hook imports a module, before the hook can use it."""

import importlib.abc
import importlib.machinery
import importlib.util
import random
import sys
from collections.abc import Callable, Mapping
from types import ModuleType

import numpy as np

Actions = Mapping[str, Callable[[ModuleType], None]]


class OnImport(importlib.abc.MetaPathFinder):
    """Calls each action with its module: now, or when the `with` block imports the module."""

    def __init__(self, actions: Actions) -> None:
        self._actions = {}
        self._searching: set[str] = set()
        for name, action in actions.items():
            if (module := sys.modules.get(name)) is None:
                self._actions[name] = action
            else:
                action(module)

    def __enter__(self) -> None:
        if self._actions:
            sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        if self._actions and self in sys.meta_path:
            sys.meta_path.remove(self)
        self._actions.clear()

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
