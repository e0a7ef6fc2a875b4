"""Pickles a script's or a notebook's hooks for a simulation's workers. Replies never use pickle."""

import functools
import io
import linecache
import marshal
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from redpoll._errors import BadValue

_DEFINITIONS = (type, FunctionType, functools._lru_cache_wrapper)


def dumps(hooks: dict[str, Callable[..., Any]]) -> bytes:
    """The hooks, and the names of the definitions that they use, for `_definitions.load`."""
    modules = {sys.modules.get(getattr(hook, "__module__", "")) for hook in hooks.values()}
    registered = cloudpickle.list_registry_pickle_by_value()
    by_value = [m for m in modules if m and m.__name__ not in registered and not _is_importable(m)]
    try:
        for module in by_value:
            cloudpickle.register_pickle_by_value(module)
        pickled = io.BytesIO()
        pickler = _Pickler(pickled)
        pickler.dump(hooks)
        # The pickler keeps its memo, so this second pickle only refers to objects of the first.
        pickler.dump(pickler.named.copy())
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
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # The module's name, the name and the object of each function and class pickled by value.
        self.named: list[tuple[str, str, Any]] = []

    def reducer_override(self, obj: Any) -> Any:
        module = getattr(obj, "__module__", "") if isinstance(obj, _DEFINITIONS) else ""
        if module and _goes_by_value(module) and _has_its_name(obj):
            self.named.append((module, obj.__qualname__, obj))
        if isinstance(obj, CodeType):
            # cloudpickle would drop the file's name, which tracebacks need. A notebook's cell has
            # no file, so its lines go along.
            cached: Any = linecache.cache.get(obj.co_filename, ())
            return _code, (marshal.dumps(obj), cached if cached[1:2] == (None,) else None)
        if isinstance(obj, functools._lru_cache_wrapper) and _goes_by_value(obj.__module__):
            # cloudpickle would send a cached function by its name, which the worker can't look up.
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def _goes_by_value(module: str) -> bool:
    return module == "__main__" or module in cloudpickle.list_registry_pickle_by_value()


def _has_its_name(definition: Any) -> bool:
    """Whether its qualified name leads to `definition`: not for a lambda, or a redefined name."""
    found: Any = sys.modules.get(definition.__module__)
    for part in getattr(definition, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is definition


def _code(marshalled: bytes, lines: Any) -> Any:
    code = marshal.loads(marshalled)
    if lines is not None:
        linecache.cache[code.co_filename] = lines
    return code


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
