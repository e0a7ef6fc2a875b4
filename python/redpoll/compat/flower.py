"""Runs Flower's clients unchanged. This module needs the package `flwr`."""

import functools
import importlib
import sys
import time
from collections.abc import Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, Metadata, RecordDict
from flwr.clientapp import ClientApp

from redpoll import _checks
from redpoll._app import App
from redpoll._app import Context as HookContext
from redpoll._errors import BadValue
from redpoll._update import Score, Update
from redpoll.compat import _flower_messages as messages
from redpoll.compat import _flower_records as records

__all__ = ["app"]


def app(
    client_app: ClientApp, run_config: Mapping[str, Any] | None = None, *, version: str = "1"
) -> App:
    """Returns an `App` whose `train` and `evaluate` hooks call a Flower client.

    If `client_app` has a `client_fn`, the app's `init` makes a client on the coordinator, and takes
    that client's parameters as the first model. Otherwise, give the run a `model=`, or give the app
    an `init`.

    Each `@client_app.query(NAME)` becomes the query NAME. A query without a name is called
    `default`.

    Args:
        client_app: Flower's `ClientApp`, with either a `client_fn` or message handlers.
        run_config: The defaults of `context.run_config`, which the run's config overrides.
        version: As for `App`.
    """
    if not isinstance(client_app, ClientApp):
        raise TypeError(f"client_app must be a flwr.clientapp.ClientApp, not {client_app!r}")
    client = _Client(client_app, dict(run_config or {}))
    made = App(_checks.text("version", version))
    made.train(client.train)
    if client.is_legacy:
        made.init(client.init)
    if client.is_legacy or "evaluate.default" in client_app._registered_funcs:
        made.evaluate(client.evaluate)
    kinds = messages.LEGACY_TYPES if client.is_legacy else client_app._registered_funcs
    for kind in kinds:
        if (name := messages.query_for(kind)) is not None:
            made.query(functools.partial(client.query, name), name=name)
    return made


class _Client:
    def __init__(self, client_app: ClientApp, run_config: dict[str, Any]) -> None:
        self.client_app, self.run_config = client_app, run_config
        self.is_legacy = client_app._call is not None
        # Flower converts to PyTorch only if that is imported, which a worker may not have done.
        self.has_torch = "torch" in sys.modules

    def init(self, ctx: HookContext) -> Any:
        content = RecordDict({"getparametersins.config": ConfigRecord()})
        try:
            reply = self._ask("get_parameters", content, ctx)
        except Exception as error:
            error.add_note("This client was made on the coordinator, since the run has no model.")
            raise
        model = records.to_list(reply["getparametersres.parameters"])
        if not model:
            raise BadValue("the client has no get_parameters: give the run a model")
        return model

    def train(self, model: Any, ctx: HookContext) -> Update | None:
        if messages.is_message(ctx.extra):
            content = self._answer(messages.join_arrays(ctx.extra, model), None, ctx)
            samples, metrics = messages.summary(content, ctx.extra["weight"])
            return Update({"content": content}, samples or 1, metrics)
        reply = self._ask("train", self._content("fitins", model, ctx), ctx)
        if not self.is_legacy:
            arrays, (samples, metrics) = _only(reply.array_records, "Array"), _score(reply, ctx)
        elif (status := reply["fitres.status"])["code"]:
            raise RuntimeError(f"fit failed: {status['message']}")
        else:
            arrays, metrics = reply["fitres.parameters"], records.numbers(reply["fitres.metrics"])
            samples = reply["fitres.num_examples"]["num_examples"]
        if samples == 0:
            return None
        return Update(records.to_model_like(model, arrays, self.is_legacy), samples, metrics)

    def evaluate(self, model: Any, ctx: HookContext) -> Score | None:
        reply = self._ask("evaluate", self._content("evaluateins", model, ctx), ctx)
        if not self.is_legacy:
            samples, metrics = _score(reply, ctx)
        else:
            # A client without `evaluate` has no samples.
            samples = reply["evaluateres.num_examples"]["num_examples"]
            metrics = records.numbers({**reply["evaluateres.metrics"], **reply["evaluateres.loss"]})
        return Score(samples, metrics) if samples else None

    def query(self, name: str, value: Any, ctx: HookContext) -> Any:
        if messages.is_message(value):
            before = ctx.state
            content = self._answer(value, name, ctx)
            return messages.query_reply(content, value, has_changed_state=ctx.state != before)
        if not name.isidentifier():
            raise BadValue(f"the query {name} takes only the messages of a ServerApp")
        if not isinstance(value, dict | None):
            raise BadValue(f"a Flower query takes a dict, as its config, and not {value!r}")
        config = ConfigRecord(value or {})
        kind = "query" if name == "default" else f"query.{name}"
        return {
            key: records.to_model(record) if isinstance(record, ArrayRecord) else dict(record)
            for key, record in self._ask(kind, RecordDict({"config": config}), ctx).items()
        }

    def _answer(self, message: dict[str, Any], query: str | None, ctx: HookContext) -> Any:
        """The reply to a ServerApp's own message, which came in `query`, or else in `train`."""
        # A worker's policy goes by the call, so the message must not reach another handler.
        if messages.query_for(kind := message["type"]) != query:
            raise BadValue(f"a message of the type {kind} can't come as {query or 'train'}")
        if message["rounds"] is not None and messages.ROUNDS in self.run_config:
            ctx.config.setdefault(messages.ROUNDS, int(message["rounds"]))
        content = records.decode_all(message["content"])
        configs = list(content.config_records.values())
        if len(configs) == 1 and query in (None, messages.EVALUATE):
            configs[0].update(self._users_own(records.flat(ctx.config, not self.is_legacy)))
        return records.encode_all(self._ask(kind, content, ctx, message))

    def _users_own(self, given: dict[str, Any]) -> dict[str, Any]:
        """The entries that are not the project's. Only these override the ServerApp's config."""
        return {key: value for key, value in given.items() if key not in self.run_config}

    def _content(self, legacy_name: str, model: Any, ctx: HookContext) -> RecordDict:
        server = ctx.config.get(records.SERVER_ENTRY, {})
        given = records.flat(ctx.config, not self.is_legacy)
        if "proximal_mu" in given:
            given["proximal-mu"] = given["proximal_mu"]
        own = self._users_own(given)
        config = {**given, **server.get("config", {}), **own, "server-round": ctx.round}
        names = server.get("arrays", "arrays"), server.get("configs", "config")
        if self.is_legacy:
            names = f"{legacy_name}.parameters", f"{legacy_name}.config"
        return RecordDict({names[0]: records.to_record(model), names[1]: ConfigRecord(config)})

    def _ask(
        self, kind: str, content: RecordDict, ctx: HookContext, sent: dict[str, Any] | None = None
    ) -> RecordDict:
        if self.has_torch:
            importlib.import_module("torch")
        given = records.flat(ctx.config)
        node = messages.node_id(ctx.client or "")
        partition = {"partition-id": ctx.index or 0, "num-partitions": ctx.clients}
        context = Context(
            run_id=1,
            node_id=node,
            node_config=partition | given,
            state=records.decode_all(ctx.state),
            run_config=self.run_config | given,
        )
        group = str(ctx.round) if sent is None else sent["group"]
        metadata = Metadata(1, "1", 1, node, "", group, time.time(), 1e9, kind)
        reply = self.client_app(Message(content=content, metadata=metadata), context)
        if reply.has_error():
            raise RuntimeError(f"the client has replied with an error: {reply.error.reason}")
        ctx.state = records.encode_all(context.state)
        return reply.content


def _only(found: Mapping[str, Any], kind: str) -> Any:
    if len(found) != 1:
        raise BadValue(f"a reply needs one {kind}Record, and this has {len(found)}")
    return next(iter(found.values()))


def _score(reply: RecordDict, ctx: HookContext) -> tuple[Any, dict[str, float]]:
    key = ctx.config.get(records.SERVER_ENTRY, {}).get("weight", "num-examples")
    metrics = dict(_only(reply.metric_records, "Metric"))
    if key not in metrics:
        raise BadValue(f"the reply's metrics have no {key}")
    samples = metrics.pop(key)
    is_whole = isinstance(samples, float) and samples.is_integer()
    return int(samples) if is_whole else samples, records.numbers(metrics)
