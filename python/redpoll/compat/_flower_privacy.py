"""Finds Flower's differential privacy and secure aggregation in what a ServerApp would run."""

import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from flwr.server import Server
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp.strategy import Strategy

_NAME = re.compile(r"DifferentialPrivacy\w+|DPFedAvg\w+|SecAgg\w*Workflow")
# A longer list holds data, and no strategies.
_LONGEST_SEARCHED = 1000


def is_protection(kind: type) -> bool:
    return _NAME.fullmatch(kind.__name__) is not None


def find(roots: list[Any], project: Path) -> list[str]:
    """The names of the protections that `roots` are, hold, or name in the project's own code."""
    found: set[str] = set()
    seen: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, str):
            found.update([value] if _NAME.fullmatch(value) else [])
        elif isinstance(value, type) and (kinds := [*filter(is_protection, value.__mro__)]):
            found.add(kinds[0].__name__)
        else:
            waiting.extend(_parts(value, project))
    return sorted(found)


def _parts(value: Any, project: Path) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | set) and len(value) <= _LONGEST_SEARCHED:
        items = value.values() if isinstance(value, dict) else value
        yield from (item for item in items if not isinstance(item, str))
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, FunctionType):
        yield getattr(value, "__wrapped__", None)
        if is_own(value, project):
            yield from _used_by(value)
    elif isinstance(value, type):
        yield from (dict(vars(kind)) for kind in value.__mro__ if is_own(kind, project))
    else:
        yield type(value)
        holds_more = isinstance(value, Strategy | legacy.Strategy | Server | DefaultWorkflow)
        if holds_more or is_own(type(value), project):
            yield getattr(value, "__dict__", None)


def code_objects(function: FunctionType) -> list[CodeType]:
    """The code of `function`, and of all that is defined inside it."""
    codes = [function.__code__]
    for code in codes:
        codes.extend(inner for inner in code.co_consts if isinstance(inner, CodeType))
    return codes


def _used_by(function: FunctionType) -> Iterator[Any]:
    """The names in the function's code, their global values, and the values in its closure."""
    for code in code_objects(function):
        values = [function.__globals__.get(name) for name in code.co_names]
        yield from (*code.co_names, *values)
        # As in `privacy.wrap(strategy)`, where `privacy` is a module.
        for module in (value for value in values if isinstance(value, ModuleType)):
            yield from (vars(module).get(name) for name in code.co_names)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue


def is_own(definition: Any, project: Path) -> bool:
    """Whether a module, a class or a function is the project's."""
    is_module = isinstance(definition, ModuleType)
    module = definition if is_module else sys.modules.get(definition.__module__)
    file = getattr(module, "__file__", None)
    return bool(file and Path(file).is_relative_to(project) and "site-packages" not in file)
