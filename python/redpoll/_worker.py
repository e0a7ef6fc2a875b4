"""Gets an app into a worker process.

An app that `redpoll run` found in a file is loaded from that file again. Any other is pickled.
"""

import contextlib
import faulthandler
import os
import sys
from pathlib import Path
from typing import Any

from redpoll import _calls, _loading, _native, _rendezvous
from redpoll._app import App

_CLIENT_HOOKS = ("setup", "train", "evaluate")
_QUERY = "query "
_START = "import sys; sys.path[:] = sys.argv[1:]; from redpoll._worker import main; main()"


def command(path: list[str]) -> list[str]:
    """The command that starts a worker which finds its modules on `path`."""
    # `multiprocessing` passes -P on, so that no file in the working folder hides a module there.
    return [sys.executable, "-P", "-c", _START, *map(os.fspath, path)]


def program(app: App | str | None, for_runs: bool = True) -> tuple[list[str], Any]:
    """The command that starts a worker for an app or its file, and the payload to send it."""
    return command(sys.path), None if app is None else _payload(app, for_runs)


def _payload(app: App | str, for_runs: bool) -> dict[str, Any]:
    if isinstance(app, str):
        return {"file": os.fsencode(app)}
    if app._source is not None:
        return {"file": os.fsencode(app._source)}
    from redpoll._pickling import dumps

    argv = list(map(os.fsencode, sys.argv))
    if not for_runs:
        return {"functions": dumps(app._functions), "argv": argv}
    hooks = {name: hook for name, hook in app._hooks.items() if name in _CLIENT_HOOKS}
    # One pickle for all, so that the hooks and the queries share their globals.
    hooks |= {_QUERY + name: query for name, query in app._queries.items()}
    return {"hooks": dumps(hooks), "argv": argv}


def _start(payload: dict[str, Any] | None, crash_log: Path) -> App:
    faulthandler.enable(os.open(crash_log, os.O_WRONLY), all_threads=False)
    if payload is None:
        return App()
    if "folder" in payload:
        # A cluster's worker may not have the run's working folder.
        with contextlib.suppress(OSError):
            os.chdir(payload["folder"])
    if "shipped" in payload:
        # A shipped app's folder must hold only the approved files, so no `__pycache__` is written.
        sys.dont_write_bytecode = True
        return _loading.app(os.fsdecode(payload["shipped"]))
    if "file" in payload:
        return _loading.app(os.fsdecode(payload["file"]))
    from redpoll._definitions import load

    sys.argv[:] = map(os.fsdecode, payload["argv"])
    app = App()
    if "hooks" in payload:
        for name, hook in load(payload.pop("hooks"), crash_log.parent).items():
            hooks = app._queries if name.startswith(_QUERY) else app._hooks
            hooks[name.removeprefix(_QUERY)] = hook
    else:
        app._functions = load(payload.pop("functions"), crash_log.parent)
    return app


def main() -> None:
    _calls.in_worker = True
    _calls.print_by_line()
    _rendezvous.prepare()
    _native.serve(_start)
