"""Runs a ServerApp's own code, and watches its strategies for their rounds, models and metrics.

The ServerApp first pauses where its rounds would begin. The run then either stops it and uses the
built-in round, or lets it go on.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from flwr.app import ArrayRecord, Context
from flwr.server import LegacyContext, SimpleClientManager
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp.strategy import Strategy

from redpoll._errors import BadValue
from redpoll.compat import _flower_loops, _flower_privacy, _flower_reading
from redpoll.compat import _flower_records as records
from redpoll.compat._flower_grid import RunGrid, too_few_nodes
from redpoll.compat._flower_reading import Reading
from redpoll.compat._flower_thread import ServerThread

_WATCHED = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
_FLOWERS_START = Strategy.start


class ServerProgram:
    def __init__(self, context: Context, rounds: int, seed: int, project: Path) -> None:
        """`rounds` is the run's last round, and `seed` is the seed of the run's `init`."""
        self.context, self.rounds, self.project = context, rounds, project
        self.thread = ServerThread(seed, self._patches)
        self.grid = RunGrid(self.thread, self._on_grid_use)
        self.server_app: Any = None
        self.reading = Reading()
        self.arrays: ArrayRecord | None = None
        """The latest model, until the run takes it."""
        self.metrics: dict[str, dict[str, float]] = {}
        """The latest of `train`, `evaluate` and `test`, until the run takes them."""
        self.has_first_model = False
        """Whether a strategy has taken the run's first model."""
        self.has_new_model = False
        """Whether any model has been seen since the first."""
        self._has_paused = False
        # The strategy's number for the round under way; 0 before a later strategy's first.
        self._round: int | None = None
        self._is_in_start = self._is_in_strategy = False

    def read(self, find_server: Callable[[], Any]) -> None:
        """Runs the ServerApp up to its first pause, or to its end."""

        def load() -> Callable[[], None]:
            # Importing the ServerApp may make the first model, so the import is seeded too.
            self.server_app = find_server()
            self.reading = Reading(later=[self.server_app._main])
            return self._main

        self.thread.start(load)

    def _main(self) -> None:
        app = self.server_app
        if app._main is not None:
            app(self.grid, self.context)
            return self.grid.flush()
        with app._lifespan(self.context):
            parts = app._server_fn(self.context) if app._server_fn else None
            server, config, strategy, manager = (
                getattr(app, f"_{name}") if parts is None else getattr(parts, name)
                for name in ("server", "config", "strategy", "client_manager")
            )
            if server is not None:
                strategy, manager = server.strategy, server.client_manager()
            context = LegacyContext(self.context, config, strategy, manager)
            self._pause(Reading(context.strategy, None, config, server, manager), True)
            _flower_loops.run_workflow(self, DefaultWorkflow(), self.grid, context, self.rounds)

    def _on_grid_use(self) -> None:
        if not self._has_paused:
            self.reading.has_own_loop = self._has_paused = True
            self.thread.ask("round")

    def _pause(self, reading: Reading, can_follow_rounds: bool) -> bool:
        """Pauses before the first strategy's rounds. Gives whether `--rounds` sets their count."""
        if self._has_paused:
            # The first pause has checked only the names in the code, and not this later strategy.
            if found := _flower_privacy.find([reading.strategy, reading.workflow], self.project):
                raise BadValue(f"the ServerApp starts {found[0]}, which Redpoll can't run")
            self._round = None if self._round is None else 0
            return False
        _flower_reading.note_later(reading)
        reading.has_own_loop = any(value is self.grid for value in reading.later)
        reading.follows_rounds = can_follow_rounds and not reading.has_own_loop
        self.reading, self._has_paused = reading, True
        self.thread.ask("round")
        return reading.follows_rounds

    def _start(self, strategy: Any, start: Any, /, *positional: Any, **named: Any) -> Any:
        """Takes the place of each `start` that the main function calls."""
        is_stock = getattr(start, "__func__", None) is self._stock_start
        declared = _FLOWERS_START.__get__(strategy) if is_stock else start
        given = _flower_reading.arguments(declared, positional, named)
        changed = _flower_reading.with_rounds(declared, positional, named, self.rounds)
        if self._pause(Reading(strategy, given), changed is not None) and changed is not None:
            positional, named = changed
        own, test = given.get("initial_arrays"), given.get("evaluate_fn")
        if isinstance(own, ArrayRecord) and (first := self.first_model(own)) is not own:
            # In place, since the project's `start` may take it under any name.
            own.clear()
            own.update(first)
        if callable(test):
            watched = self._watched_test(test)
            positional = tuple(watched if it is test else it for it in positional)
            named = {name: watched if it is test else it for name, it in named.items()}
        self._is_in_start = True
        try:
            result = start(*positional, **named)
        finally:
            self._is_in_start = False
        # A project's own `start` may have made its model in another way than by `aggregate_train`.
        self.report("train", None, getattr(result, "arrays", result))
        return result

    def _workflow(self, workflow: Any, grid: Any, context: Any) -> None:
        manager, config = context.client_manager, context.config
        follows = self._pause(
            Reading(context.strategy, None, config, None, manager, workflow), True
        )
        rounds = self.rounds if follows else config.num_rounds
        _flower_loops.run_workflow(self, workflow, grid, context, rounds)

    def _watched_test(self, test: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(test, updated=())
        def watched(*positional: Any, **named: Any) -> Any:
            given = [*positional, *named.values()]
            # The call before the first round has no line in the history.
            if any(type(value) is int and value == 0 for value in given):
                return test(*positional, **named)
            for value in given:
                self.report("test", None, value)
            metrics = test(*positional, **named)
            self.report("test", metrics)
            return metrics

        return watched

    def _watched(self, name: str, method: Any, /, *positional: Any, **named: Any) -> Any:
        """Calls a strategy's method. Its calls of inner strategies are not reported."""
        if self._is_in_strategy:
            return method(*positional, **named)
        self._on_grid_use()
        number = named.get("server_round", positional[0] if positional else None)
        if name == "configure_train" and isinstance(number, int):
            self.begin_round(number)
        self._is_in_strategy = True
        try:
            result = method(*positional, **named)
            result = list(result) if isinstance(result, Iterator) else result
        finally:
            self._is_in_strategy = False
        if name == "aggregate_train" and isinstance(result, tuple | list) and len(result) == 2:
            self.report("train", result[1], result[0])
        elif name == "aggregate_evaluate":
            self.report("evaluate", result)
        return result

    def enter_loop(self, state: dict[str, Any]) -> None:
        # The main function may read its context after the loop.
        state.setdefault("context", self.context)
        self.thread.ask("loop", state)
        if state["round"] or self._round is not None:
            self._round, self.grid.counts_rounds = state["round"], False
        self.has_new_model |= state["round"] > 0

    def begin_round(self, number: int) -> None:
        if self._round not in (None, number):
            self.grid.flush()
            self.thread.ask("round")
        self._round, self.grid.counts_rounds = number, False

    def end_round(self, state: dict[str, Any]) -> None:
        self.thread.ask("checkpoint", state)

    def first_model(self, own: ArrayRecord | None) -> ArrayRecord | None:
        """The model that a strategy starts from. Only the first strategy's can be replaced."""
        if self.has_first_model:
            return own
        self.has_first_model, encoded = True, None if own is None else records.encode(own)
        first = self.thread.ask("first model", encoded)
        self.arrays = first and records.decode(*first)
        return own if first == encoded else records.decode(*first)

    def report(self, phase: str, metrics: Any, arrays: Any = None) -> None:
        """Keeps `metrics` if they are a mapping, and `arrays` if they are a model."""
        if hasattr(metrics, "items"):
            self.metrics[phase] = records.numbers(metrics)
        if isinstance(arrays, ArrayRecord) and arrays:
            # Reading a record may empty it, as `to_numpy_ndarrays(keep_input=False)` does.
            self.arrays, self.has_new_model = ArrayRecord(dict(arrays)), True

    @functools.cached_property
    def _stock_start(self) -> Callable[..., Any]:
        def start(strategy: Any, *positional: Any, **named: Any) -> Any:
            if self._is_in_start:
                return _flower_loops.start(self, strategy, *positional, **named)
            # As in `FedAvg.start(strategy, ...)`, or `super().start(...)` in another method.
            return self._start(strategy, start.__get__(strategy), *positional, **named)

        return start

    @contextlib.contextmanager
    def _patches(self) -> Iterator[None]:
        def attribute(strategy: Any, name: str) -> Any:
            """Catches these methods in every subclass, even one that the main function defines."""
            value = object.__getattribute__(strategy, name)
            if name == "start" and not self._is_in_start:
                return functools.partial(self._start, strategy, value)
            if name in _WATCHED and not self._is_in_strategy and self.thread.is_current():
                return functools.partial(self._watched, name, value)
            return value

        def workflow(workflow: Any, grid: Any, context: Any) -> None:
            self._workflow(workflow, grid, context)

        def wait_for(manager: Any, num_clients: int, timeout: int = 0) -> bool:
            if len(manager.clients) < num_clients:
                raise too_few_nodes(len(manager.clients))
            return True

        with contextlib.ExitStack() as patches:
            for owner, name, value in [
                (Strategy, "start", self._stock_start),
                (Strategy, "__getattribute__", attribute),
                (DefaultWorkflow, "__call__", workflow),
                (SimpleClientManager, "wait_for", wait_for),
                *_identity(),
            ]:
                patches.enter_context(mock.patch.object(owner, name, value))
            yield


@functools.cache
def _identity() -> list[tuple[Any, str, int]]:
    """The sender that a new `Message` names, in the versions of Flower that need one."""
    try:
        identity = importlib.import_module("flwr.supercore.task_identity").TaskIdentity
    except ModuleNotFoundError:
        return []
    return [(identity, name, 1) for name in ("_task_id", "_run_id", "_node_id")]
