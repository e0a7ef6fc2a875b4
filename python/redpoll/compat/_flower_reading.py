"""Runs a ServerApp up to where it would start its rounds, and gives what it starts them with."""

import ast
import contextlib
import inspect
import linecache
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn
from unittest import mock

from flwr.app import ArrayRecord, ConfigRecord
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp.strategy import Strategy

_START_PARAMETERS = list(inspect.signature(Strategy.start).parameters)[1:]


@dataclass
class Reading:
    """It has no `strategy` if the main function ends, or uses the `Grid`, before it starts one."""

    strategy: Any = None
    arguments: dict[str, Any] | None = None
    """Those of the strategy's `start`, in the message API."""
    config: Any = None
    """The `ServerConfig`, in the older style, which also has the next three."""
    server: Any = None
    client_manager: Any = None
    workflow: Any = None
    skipped_at: str | None = None
    """The file and line of the first statement that does not run."""
    skipped: list[Any] = field(default_factory=list)
    """The names that the statements that don't run use, and the values of those names."""


class _Stop(BaseException):
    """Ends a ServerApp's main function."""


class _NoGrid:
    def __getattr__(self, name: str) -> NoReturn:
        raise _Stop


def read(server_app: Any, context: Any) -> Reading:
    if server_app._main is not None:
        return _read_main(server_app, context)
    names = "server", "config", "strategy", "client_manager"
    with server_app._lifespan(context):
        parts = server_app._server_fn(context) if server_app._server_fn else None
    server, config, strategy, manager = (
        getattr(server_app, f"_{name}") if parts is None else getattr(parts, name) for name in names
    )
    if server is not None:
        strategy, manager = server.strategy, server.client_manager()
    return Reading(strategy or legacy.FedAvg(), None, config, server, manager)


def _read_main(server_app: Any, context: Any) -> Reading:
    found: list[Reading] = []
    here = inspect.currentframe()

    def stop(reading: Reading) -> NoReturn:
        frame = inspect.currentframe()
        while frame is not None and frame is not here:
            if frame.f_globals.get("__name__", "").partition(".")[0] != "flwr":
                _note_skipped(frame, reading)
            frame = frame.f_back
        found.append(reading)
        raise _Stop

    def start(self: Any, *positional: Any, **named: Any) -> NoReturn:
        stop(Reading(self, _arguments(original.__get__(self), positional, named)))

    def attribute(self: Any, name: str) -> Any:
        """Catches `start` in every subclass, even in one that the main function defines."""
        value = object.__getattribute__(self, name)
        if name != "start" or getattr(value, "__func__", None) is start:
            return value
        return lambda *positional, **named: stop(
            Reading(self, _arguments(value, positional, named))
        )

    def workflow(self: Any, grid: Any, context: Any) -> NoReturn:
        stop(Reading(context.strategy, None, context.config, None, context.client_manager, self))

    original = Strategy.start
    with (
        mock.patch.object(Strategy, "start", start),
        mock.patch.object(Strategy, "__getattribute__", attribute),
        mock.patch.object(DefaultWorkflow, "__call__", workflow),
        contextlib.suppress(_Stop),
    ):
        server_app(_NoGrid(), context)
    return found[0] if found else Reading(skipped=[server_app._main])


def _arguments(
    start: Callable[..., Any], positional: tuple[Any, ...], named: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of a `start` that may be the project's own, under Flower's names for them."""
    signature = inspect.signature(start)
    bound = signature.bind(*positional, **named)
    bound.apply_defaults()
    given: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            given.update(zip(_START_PARAMETERS[len(given) :], value, strict=False))
        else:
            given.update(value if kind is inspect.Parameter.VAR_KEYWORD else {name: value})
    for name in [name for name in given if name not in _START_PARAMETERS]:
        if isinstance(given[name], ArrayRecord):
            given.setdefault("initial_arrays", given[name])
        elif isinstance(given[name], ConfigRecord):
            given.setdefault("evaluate_config" if "eval" in name else "train_config", given[name])
    return given


def _note_skipped(frame: FrameType, reading: Reading) -> None:
    """Adds the statements that `frame` would have gone on to."""
    file = frame.f_code.co_filename
    if file == __file__:
        return
    tree = ast.parse("".join(linecache.getlines(file, frame.f_globals)))
    later = [node for node in _after(tree, frame.f_lineno) if not _only_reports(node)]
    if later and reading.skipped_at is None:
        reading.skipped_at = f"{Path(file).name}, line {later[0].lineno}"
    values = {**frame.f_globals, **frame.f_locals}
    for node in (node for statement in later for node in ast.walk(statement)):
        if isinstance(node, ast.Name):
            reading.skipped += [node.id, values.get(node.id)]
        elif isinstance(node, ast.Attribute | ast.alias):
            reading.skipped.append(node.attr if isinstance(node, ast.Attribute) else node.name)


def _after(node: ast.AST, line: int) -> list[ast.stmt]:
    """The statements that follow the one at `line` in its function, and any loop around it."""
    later: list[ast.stmt] = []
    while inner := next(_blocks_at(node, line), None):
        node, rest = inner
        later = [*rest, *later]
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Return):
            later = []
        elif isinstance(node, ast.For | ast.While):
            later.insert(0, node)
        elif isinstance(node, ast.Try):
            later = [*node.orelse, *later]
    return later


def _blocks_at(node: ast.AST, line: int) -> Iterator[tuple[ast.AST, list[ast.stmt]]]:
    """The statement directly in `node` that spans `line`, and the rest of its block."""
    for name in ("body", "orelse", "finalbody", "handlers", "cases"):
        block = getattr(node, name, [])
        for index, inner in enumerate(block):
            # A case of a `match` has no lines of its own.
            first, last = (inner.body[0], inner.body[-1]) if name == "cases" else (inner, inner)
            if first.lineno <= line <= last.end_lineno:
                yield inner, [later for later in block[index + 1 :] if isinstance(later, ast.stmt)]


def _only_reports(statement: ast.stmt) -> bool:
    """Whether it only prints, logs or returns, so that nothing is lost without it."""
    calls = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
    names = {getattr(call, "id", getattr(call, "attr", "")) for call in calls}
    is_simple = isinstance(statement, ast.Expr | ast.Return | ast.Pass)
    return is_simple and names <= {"print", "pprint", "log", "info", "debug", "str", "len"}
