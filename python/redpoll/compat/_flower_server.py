"""Gives a project's app what its clients rely on from the server: a first model, config, a test."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import Context, RecordDict
from flwr.common import parameters_to_ndarrays

from redpoll import _calls
from redpoll._app import App
from redpoll._app import Context as HookContext
from redpoll._errors import BadValue
from redpoll.compat import _flower_plan, _flower_reading
from redpoll.compat import _flower_records as records
from redpoll.compat.flower import _SERVER


@dataclass
class _Hooks:
    model: Any = None
    # By the round, and whether it is for training.
    config: Callable[[int, bool], Any] = lambda round, trains: {}
    test: Callable[[int, Any], Any] = lambda round, model: None
    keys: dict[str, str] = field(default_factory=dict)


def follow(
    app: App,
    find_server: Callable[[], Any],
    run_config: dict[str, Any],
    seed: int,
    project: Path,
) -> _flower_plan.Plan:
    """Reads the ServerApp, and gives `app` its hooks. `seed` is that of the run's `init`."""

    def read(ctx: HookContext) -> tuple[Any, _flower_reading.Reading]:
        # Importing it may make the first model too.
        server_app = find_server()
        context = Context(1, 1, {}, RecordDict(), run_config)
        return server_app, _flower_reading.read(server_app, context)

    server_app, reading = _calls.call(read, (), HookContext(seed=seed), None)
    strategy, given = _flower_plan.unwrapped(reading.strategy), reading.arguments
    hooks = _of_legacy(strategy) if given is None else _of_start(strategy, given)
    ask_a_client = app._hooks.get("init")

    @app.init
    def init(ctx: HookContext) -> Any:
        if hooks.model is None and ask_a_client is None:
            raise BadValue("the ServerApp starts no strategy with a model: give --model")
        return hooks.model or (ask_a_client and ask_a_client(ctx))

    @app.test
    def test(model: Any, ctx: HookContext) -> dict[str, float]:
        return records.numbers(hooks.test(ctx.round, records.to_record(model)) or {})

    def instruct(ctx: HookContext, trains: bool) -> dict[str, Any]:
        return {_SERVER: {"config": dict(hooks.config(ctx.round, trains) or {}), **hooks.keys}}

    app._hooks["instruct_train"] = lambda ctx: instruct(ctx, True)
    app._hooks["instruct_evaluate"] = lambda ctx: instruct(ctx, False)
    return _flower_plan.make(server_app, reading, project)


def _of_start(strategy: Any, given: dict[str, Any]) -> _Hooks:
    model, evaluate = given.get("initial_arrays"), given.get("evaluate_fn")
    keys = {"arrays": "arrayrecord_key", "configs": "configrecord_key", "weight": "weighted_by_key"}
    return _Hooks(
        None if model is None else records.to_model(model),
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
    return _Hooks(parameters and parameters_to_ndarrays(parameters), config, test)
