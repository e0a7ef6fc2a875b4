"""Pickles a script's or a notebook's hooks: only for a simulation's workers, and never back."""

import functools
import io
import linecache
import marshal
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from redpoll._errors import BadValue


def dumps(hooks: dict[str, Callable[..., Any]]) -> bytes:
    homes = {sys.modules.get(getattr(hook, "__module__", "")) for hook in hooks.values()}
    registered = cloudpickle.list_registry_pickle_by_value()
    by_value = [m for m in homes if m and m.__name__ not in registered and not _is_importable(m)]
    try:
        for module in by_value:
            cloudpickle.register_pickle_by_value(module)
        pickled = io.BytesIO()
        _Pickler(pickled).dump(hooks)
        return pickled.getvalue()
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
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
    return spec is not None and spec.origin == getattr(sys.modules.get(name), "__file__", None)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle would drop the file's name, which tracebacks need. A notebook's cell has
            # no file, so its lines go along.
            cached: Any = linecache.cache.get(obj.co_filename, ())
            return _code, (marshal.dumps(obj), cached if cached[1:2] == (None,) else None)
        if isinstance(obj, functools._lru_cache_wrapper) and _goes_by_value(obj.__module__):
            # It would go by its name, which the worker can't look up.
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def _goes_by_value(module: str) -> bool:
    return module == "__main__" or module in cloudpickle.list_registry_pickle_by_value()


def _code(marshalled: bytes, lines: Any) -> Any:
    code = marshal.loads(marshalled)
    if lines is not None:
        linecache.cache[code.co_filename] = lines
    return code


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
