"""Takes from a ServerApp what its clients rely on: the first model, their config, and its own test.

The app is run up to where it would start its strategy.
"""

import contextlib
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn
from unittest import mock

from flwr.app import Context, RecordDict
from flwr.common import parameters_to_ndarrays
from flwr.serverapp.strategy import Strategy

import redpoll
from redpoll.compat import _flower_records as records
from redpoll.compat.flower import _SERVER


@dataclass
class _Intent:
    strategy: Any = None
    model: Any = None
    # By the round, and whether it is for training.
    config: Callable[[int, bool], Any] = lambda round, trains: {}
    test: Callable[[int, Any], Any] = lambda round, model: None
    keys: dict[str, str] = field(default_factory=dict)


class _Stop(BaseException):
    """Ends a ServerApp's main function, with the arguments of `Strategy.start` if it got there."""


class _NoGrid:
    def __getattr__(self, name: str) -> NoReturn:
        raise _Stop


def follow(app: redpoll.App, server_app: Callable[[], Any], run_config: dict[str, Any]) -> None:
    found: list[_Intent] = []
    ask_a_client = app._hooks.get("init")

    def intent(ctx: redpoll.Context) -> _Intent:
        if not found:
            context = Context(1, 1, {}, RecordDict(), run_config | records.flat(ctx.config))
            found.append(_read(server_app(), context))
            name = type(found[0].strategy).__name__ if found[0].strategy else "main function"
            logging.getLogger("redpoll").warning(
                "the ServerApp's %s does not run: --strategy, --fraction and --rounds decide", name
            )
        return found[0]

    @app.init
    def init(ctx: redpoll.Context) -> Any:
        if intent(ctx).model is None and ask_a_client is None:
            raise redpoll.BadValue("the ServerApp starts no strategy with a model: give --model")
        return intent(ctx).model or (ask_a_client and ask_a_client(ctx))

    @app.test
    def test(model: Any, ctx: redpoll.Context) -> dict[str, float]:
        return records.numbers(intent(ctx).test(ctx.round, records.to_record(model)) or {})

    def instruct(ctx: redpoll.Context, trains: bool) -> dict[str, Any]:
        config = dict(intent(ctx).config(ctx.round, trains) or {})
        return {_SERVER: {"config": config, **intent(ctx).keys}}

    app._hooks["instruct_train"] = lambda ctx: instruct(ctx, True)
    app._hooks["instruct_evaluate"] = lambda ctx: instruct(ctx, False)


def _read(server_app: Any, context: Context) -> _Intent:
    if server_app._main is None:
        parts = server_app._server_fn(context) if server_app._server_fn else None
        return _of_legacy(parts.strategy if parts else server_app._strategy)
    signature, given = inspect.signature(Strategy.start), {}

    def start(*positional: Any, **named: Any) -> NoReturn:
        given.update(signature.bind(*positional, **named).arguments)
        raise _Stop

    with mock.patch.object(Strategy, "start", start), contextlib.suppress(_Stop):
        server_app(_NoGrid(), context)
    if not given:
        return _Intent()
    strategy, evaluate = given["self"], given.get("evaluate_fn")
    keys = {"arrays": "arrayrecord_key", "configs": "configrecord_key", "weight": "weighted_by_key"}
    return _Intent(
        strategy,
        records.to_model(given["initial_arrays"]),
        lambda round, trains: given.get("train_config" if trains else "evaluate_config"),
        lambda round, record: evaluate and evaluate(round, record),
        {ours: getattr(strategy, key) for ours, key in keys.items() if hasattr(strategy, key)},
    )


def _of_legacy(strategy: Any) -> _Intent:
    def config(round: int, trains: bool) -> Any:
        make = getattr(strategy, "on_fit_config_fn" if trains else "on_evaluate_config_fn", None)
        return make and make(round)

    def test(round: int, record: Any) -> Any:
        evaluate = getattr(strategy, "evaluate_fn", None)
        result = evaluate and evaluate(round, records.to_list(record), {})
        return result and {**result[1], "loss": float(result[0])}

    parameters = getattr(strategy, "initial_parameters", None)
    return _Intent(strategy, parameters and parameters_to_ndarrays(parameters), config, test)
