"""Finds the app in a Python file."""

import importlib
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any

from redpoll import _importing, _sources
from redpoll._app import App
from redpoll._errors import BadValue


def module(given: str) -> ModuleType:
    """Runs a file as `import` would, with its folder on the path."""
    path = Path(given).absolute()
    if not path.is_file():
        raise BadValue(f"cannot open {given}: there is no such file")
    sys.argv[:] = [given]
    return _importing.run(path)


def functions(given: str) -> dict[str, Callable[..., Any]]:
    """The functions of an uploaded file's app, or else all of the file's public functions."""
    # The file may import other uploads, which may have changed since the last import.
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(Path.cwd()))
    importlib.invalidate_caches()
    names = vars(module(given))
    apps = [value for value in names.values() if isinstance(value, App)]
    served = {name: function for app in apps for name, function in app._functions.items()}
    return served or {k: v for k, v in names.items() if callable(v) and not k.startswith("_")}


def app(given: str) -> App:
    """The app of `FILE`, `FILE:NAME` or a Flower project's folder."""
    if "://" in given:
        # The message leaves out the URL, which may hold a token or a password.
        raise BadValue("the app is a Python file, not a URL")
    if Path(given).is_dir():
        from redpoll.compat._flower_project import load

        return load(Path(given).absolute())
    path, _, name = given.rpartition(":")
    if Path(given).is_file() or not path:
        path, name = given, ""
    absolute = Path(path).absolute()
    defined = vars(module(path))
    apps = {key: value for key, value in defined.items() if isinstance(value, App)}
    if not apps and any(str(type(it).__module__).startswith("flwr.") for it in defined.values()):
        raise BadValue(
            f"{path} is a part of a Flower project: give the folder of its pyproject.toml"
        )
    if not apps:
        raise BadValue(f"{path} has no app: it needs a line such as `app = redpoll.App()`")
    if not name:
        name = next(iter(apps)) if len(set(apps.values())) == 1 else "app"
    if name not in apps:
        raise BadValue(f"{path} has no app called {name}, but {', '.join(apps)}: give FILE:NAME")
    apps[name]._source = f"{absolute}:{name}"
    apps[name]._files = _sources.of_loaded_file(absolute, name)
    return apps[name]


def app_and_server(
    given: str, config: dict[str, Any], rounds: int, seed: int, flags: Collection[str]
) -> tuple[App, Any]:
    """The app for `redpoll run`, and the plan of its ServerApp if it is a Flower project."""
    if not Path(given).is_dir():
        return app(given), None
    from redpoll.compat._flower_project import load_with_server

    return load_with_server(Path(given).absolute(), config, rounds, seed, flags)
