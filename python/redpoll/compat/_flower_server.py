"""Gives a project's app its server's side: the first model, config, a test, or whole rounds."""

import atexit
import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import Context, RecordDict
from flwr.common import parameters_to_ndarrays

from redpoll._app import App
from redpoll._app import Context as HookContext
from redpoll._errors import BadValue
from redpoll.compat import _flower_plan
from redpoll.compat import _flower_records as records
from redpoll.compat._flower_program import ServerProgram
from redpoll.compat._flower_rounds import OwnRounds

# A run needs a model, also if its ServerApp only asks queries.
_NO_MODEL = b""


@dataclass
class _Hooks:
    model: Any = None
    # Gives the clients' config for a round: that of `train` if the flag is set, else of `evaluate`.
    config: Callable[[int, bool], Any] = lambda round, trains: {}
    test: Callable[[int, Any], Any] = lambda round, model: None
    keys: dict[str, str] = field(default_factory=dict)


@dataclass
class Command:
    """What `redpoll run` has been given."""

    run_config: dict[str, Any]
    rounds: int
    has_rounds_entry: bool
    """Whether `num-server-rounds` follows `rounds`."""
    seed: int
    """The seed of the run's `init`."""
    flags: Collection[str]


def follow(
    app: App, find_server: Callable[[], Any], command: Command, project: Path
) -> _flower_plan.Plan:
    """Runs the ServerApp up to its rounds, and gives `app` its hooks."""
    context = Context(1, 1, {}, RecordDict(), command.run_config)
    program = ServerProgram(context, command.rounds, command.seed, project)
    program.read(find_server)
    reading = program.reading
    plan = _flower_plan.make(program.server_app, reading, project, command.flags)
    strategy, given = _flower_plan.unwrapped(reading.strategy), reading.arguments
    hooks = _of_legacy(strategy) if given is None else _of_start(strategy, given)
    ask_a_client = app._hooks.get("init")
    _add_built_in(app, hooks, ask_a_client)
    if plan.runs_rounds:
        rounds = OwnRounds(program, set(app._queries), command.has_rounds_entry)
        _add_own(app, rounds, hooks.model, ask_a_client)
        # The run may end before the ServerApp does, whose lifespan must still be closed.
        atexit.register(program.thread.stop)
    else:
        program.thread.stop()
    return plan


def _add_built_in(app: App, hooks: _Hooks, ask_a_client: Any) -> None:
    @app.init
    def init(ctx: HookContext) -> Any:
        if hooks.model is None and ask_a_client is None:
            raise BadValue("the ServerApp starts no strategy with a model: give --model")
        return hooks.model or (ask_a_client and ask_a_client(ctx))

    @app.test
    def test(model: Any, ctx: HookContext) -> dict[str, float]:
        return records.numbers(hooks.test(ctx.round, records.to_record(model)) or {})

    def instruct(ctx: HookContext, trains: bool) -> dict[str, Any]:
        config = dict(hooks.config(ctx.round, trains) or {})
        return {records.SERVER_ENTRY: {"config": config, **hooks.keys}}

    app._hooks["instruct_train"] = lambda ctx: instruct(ctx, True)
    app._hooks["instruct_evaluate"] = lambda ctx: instruct(ctx, False)


def _add_own(app: App, rounds: OwnRounds, first_model: Any, ask_a_client: Any) -> None:
    """Adds the hooks for the ServerApp's own rounds.

    They fall back on the built-in round's hooks, for a folder that was trained with that round.
    """
    built_in = dict(app._hooks)
    app.round(rounds.run_round)

    @app.init
    def init(ctx: HookContext) -> Any:
        if not first_model and ask_a_client is not None:
            # If this fails, the first round asks a real client, as Flower does.
            with contextlib.suppress(Exception):
                rounds.clients_model = ask_a_client(ctx)
        rounds.init_model = first_model or rounds.clients_model or _NO_MODEL
        return rounds.init_model

    @app.test
    def test(model: Any, ctx: HookContext) -> Any:
        is_own = ctx.round > 0 and not rounds.is_built_in
        return rounds.tested if is_own else built_in["test"](model, ctx)

    app._hooks["instruct_train"] = lambda ctx: (
        built_in["instruct_train"](ctx) if rounds.is_built_in else {}
    )


def _of_start(strategy: Any, given: dict[str, Any]) -> _Hooks:
    model, evaluate = given.get("initial_arrays"), given.get("evaluate_fn")
    keys = {"arrays": "arrayrecord_key", "configs": "configrecord_key", "weight": "weighted_by_key"}
    return _Hooks(
        None if model is None else records.model_of(model),
        lambda round, trains: given.get("train_config" if trains else "evaluate_config"),
        lambda round, record: evaluate and evaluate(round, record),
        {ours: getattr(strategy, key) for ours, key in keys.items() if hasattr(strategy, key)},
    )


def _of_legacy(strategy: Any) -> _Hooks:
    def config(round: int, trains: bool) -> Any:
        make = getattr(strategy, "on_fit_config_fn" if trains else "on_evaluate_config_fn", None)
        return make and make(round)

    def test(round: int, record: Any) -> Any:
        evaluate = getattr(strategy, "evaluate_fn", None)
        result = evaluate and evaluate(round, records.to_list(record), {})
        return result and {**result[1], "loss": float(result[0])}

    parameters = getattr(strategy, "initial_parameters", None)
    try:
        model = parameters and parameters_to_ndarrays(parameters)
    except (ValueError, EOFError):
        # Such as XGBoost's trees, which only the ServerApp's own rounds can send.
        model = None
    return _Hooks(model, config, test)
