"""Gets an app into a worker process on this machine.

An app from a file is loaded from that file again. Any other, such as a script's or a notebook's, is
pickled: only from a process to its own child, and never back.
"""

import faulthandler
import os
import pickle
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from redpoll import _calls, _loading, _native
from redpoll._app import App
from redpoll._errors import BadValue

_START = "import sys; sys.path[:] = sys.argv[1:]; from redpoll._worker import main; main()"


def program(app: App) -> tuple[list[str], dict[str, Any]]:
    """The command that starts a worker for `app`, and what that worker needs to hear."""
    command = [sys.executable, "-c", _START, *map(os.fspath, sys.path)]
    if app._source is not None:
        return command, {"file": os.fsencode(app._source)}
    return command, {"hooks": _pickled(app), "argv": list(map(os.fsencode, sys.argv))}


def _pickled(app: App) -> bytes:
    import cloudpickle

    hooks = {name: hook for name, hook in app._hooks.items() if name not in ("init", "test")}
    homes = {sys.modules.get(getattr(hook, "__module__", "")) for hook in hooks.values()}
    registered = cloudpickle.list_registry_pickle_by_value()
    by_value = [m for m in homes if m and m.__name__ not in registered and not _is_importable(m)]
    try:
        for module in by_value:
            cloudpickle.register_pickle_by_value(module)
        return bytes(cloudpickle.dumps(hooks))
    except Exception as error:
        raise BadValue(
            f"the app's hooks use something that can't be sent to a worker process: {error}\n"
            "  Make it in @app.setup and read it from ctx.cache, or use LocalRunner(workers=0)."
        ) from error
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _is_importable(module: ModuleType) -> bool:
    """Whether a new process would get `module` by its name."""
    name = module.__name__.partition(".")[0]
    specs = (
        finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec")
    )
    spec = next(filter(None, specs), None)
    return spec is not None and spec.origin == getattr(sys.modules.get(name), "__file__", None)


def _start(payload: dict[str, Any], last_words: Path) -> App:
    faulthandler.enable(os.open(last_words, os.O_WRONLY), all_threads=False)
    if "file" in payload:
        return _loading.app(os.fsdecode(payload["file"]))
    sys.argv[:] = map(os.fsdecode, payload["argv"])
    app = App()
    app._hooks = pickle.loads(payload.pop("hooks"))
    return app


def main() -> None:
    _calls.in_worker = True
    _calls.print_by_line()
    _native.serve(_start)
