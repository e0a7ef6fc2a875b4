"""What a ServerApp starts its rounds with, and which of its statements come after them."""

import ast
import inspect
import linecache
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import Strategy

_START_PARAMETERS = list(inspect.signature(Strategy.start).parameters)[1:]


@dataclass
class Reading:
    """What is known of a ServerApp at its first pause.

    `strategy` is None if the main function ends, or uses the `Grid`, before it starts one.
    """

    strategy: Any = None
    arguments: dict[str, Any] | None = None
    """The arguments of the strategy's `start`, in the message API."""
    config: Any = None
    """The `ServerConfig`. This and the next three fields are set only in the older style."""
    server: Any = None
    client_manager: Any = None
    workflow: Any = None
    later_at: str | None = None
    """The file and line of the first statement after the rounds."""
    later: list[Any] = field(default_factory=list)
    """The names that those statements use, and the values of those names."""
    has_own_loop: bool = False
    """Whether the main function uses the `Grid` before or after its first strategy."""
    follows_rounds: bool = False
    """Whether `--rounds` can set the first strategy's count of rounds."""


def arguments(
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


def with_rounds(
    start: Callable[..., Any], positional: tuple[Any, ...], named: dict[str, Any], rounds: int
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments with `rounds` as their `num_rounds`, unless `start` has no such parameter."""
    signature = inspect.signature(start)
    bound = signature.bind(*positional, **named)
    if "num_rounds" in signature.parameters:
        bound.apply_defaults()
        bound.arguments["num_rounds"] = rounds
        return bound.args, bound.kwargs
    if "num_rounds" in named:
        return positional, {**named, "num_rounds": rounds}
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    at = _START_PARAMETERS.index("num_rounds")
    if inspect.Parameter.VAR_POSITIONAL not in kinds[: at + 1]:
        return None
    if len(positional) > at:
        return (*positional[:at], rounds, *positional[at + 1 :]), named
    takes_names = inspect.Parameter.VAR_KEYWORD in kinds
    return (positional, {**named, "num_rounds": rounds}) if takes_names else None


def note_later(reading: Reading) -> None:
    """Adds the statements that the project's code goes on to, once the calling function returns."""
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("flwr", "redpoll", "threading"):
            _note_later_in(frame, reading)
        frame = frame.f_back


def _note_later_in(frame: FrameType, reading: Reading) -> None:
    file = frame.f_code.co_filename
    tree = ast.parse("".join(linecache.getlines(file, frame.f_globals)))
    later = [node for node in _after(tree, frame.f_lineno) if not _only_reports(node)]
    if later and reading.later_at is None:
        reading.later_at = f"{Path(file).name}, line {later[0].lineno}"
    values = {**frame.f_globals, **frame.f_locals}
    for node in (node for statement in later for node in ast.walk(statement)):
        if isinstance(node, ast.Name):
            reading.later += [node.id, values.get(node.id)]
        elif isinstance(node, ast.Attribute | ast.alias):
            reading.later.append(node.attr if isinstance(node, ast.Attribute) else node.name)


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
    """Whether `statement` only prints, logs or returns, so that nothing is lost without it."""
    calls = [node.func for node in ast.walk(statement) if isinstance(node, ast.Call)]
    names = {getattr(call, "id", getattr(call, "attr", "")) for call in calls}
    is_simple = isinstance(statement, ast.Expr | ast.Return | ast.Pass)
    return is_simple and names <= {"print", "pprint", "log", "info", "debug", "str", "len"}
