"""`Server`, through which a round calls its clients, and the `Replies` that it gets."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from redpoll import _checks, _native
from redpoll._round import Round
from redpoll.strategies import Strategy, _spec


@dataclass(frozen=True)
class Each:
    """Gives each client its own model, extra or query value.

    Pass it to a call in place of the model, the extra or the value. The call then goes to the
    clients that `values` names.
    """

    values: Mapping[str, Any]
    """What to send to each client, by the client's name."""

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping):
            raise TypeError(f"Each takes a dict by client, not {type(self.values).__name__}")
        for client in self.values:
            _checks.text("a client's name", client)


def call_arguments(
    model: Any, value: Any, clients: Iterable[str] | None, check: bool = True
) -> dict[str, Any]:
    """A call in the form that the binding reads."""
    if isinstance(clients, str) or not isinstance(clients, Iterable | None):
        raise TypeError(f"clients must be a list of names, not {clients!r}")
    return {
        "model": model,
        "each_model": dict(model.values) if isinstance(model, Each) else None,
        "value": value,
        "each_value": dict(value.values) if isinstance(value, Each) else None,
        "clients": None if clients is None else _checks.names(clients),
        "check": bool(check),
    }


class Replies(Mapping[str, Any]):
    """The result of a call: a mapping from each client's name to its `Update`, `Score` or value.

    It leaves out the clients that failed, and those whose hook returned None. The names are in
    `sorted` order. A reply is read each time that you ask for it, so a loop holds only one in
    memory. A round's replies are valid only during that round.

    Under `secure`, no single reply can be read. Under `privacy`, only `aggregate()` and `metrics`
    are available.
    """

    __slots__ = ("_native",)

    def __init__(self, native: _native.Replies) -> None:
        self._native = native

    def __getitem__(self, client: str) -> Any:
        if not isinstance(client, str):
            raise KeyError(client)
        return self._native.get(client)

    def __contains__(self, client: object) -> bool:
        return isinstance(client, str) and self._native.contains(client)

    def __iter__(self) -> Iterator[str]:
        return iter(self._native.clients())

    def __len__(self) -> int:
        return self._native.count()

    def __repr__(self) -> str:
        try:
            return f"<Replies of {len(self)} clients; {len(self.failures)} failed>"
        except ValueError:
            return "<Replies that privacy withholds, or of a round that has ended>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("Replies stay with the coordinator: dict(replies) reads them all")

    @property
    def failures(self) -> dict[str, str]:
        """The cause for each client that failed."""
        return self._native.failures()

    @property
    def samples(self) -> int:
        """The total samples of all replies. A query's replies have no samples."""
        return self._native.samples()

    @property
    def metrics(self) -> dict[str, float]:
        """Each metric's mean, weighted by samples. For a pooled metric, its headline number."""
        return self._native.metrics()

    @property
    def pooled(self) -> dict[str, Any]:
        """The whole object of each pooled metric. See `redpoll.metrics`."""
        return self._native.pooled()

    def aggregate(self, strategy: str | Strategy | None = None) -> Any:
        """Combines the updates, by `strategy` or else the run's, and returns the new model.

        The strategy steps from the model that the call sent. If there are no updates, the result is
        that model. A strategy that keeps state can aggregate only once in a round.
        """
        return self._native.aggregate(None if strategy is None else _spec(strategy))

    def sum(self) -> Any:
        """Returns the unweighted sum of the updates' extras, or of a query's values.

        It adds numbers, arrays and objects from `redpoll.metrics`, in any nesting of dicts, lists
        and tuples. If there are no replies, the sum is 0.

        A reply is refused if it has a NaN or an infinity, or another structure than most replies.
        Its client then counts as failed.

        Raises:
            RoundFailed: Too few clients are left for the quorum.
        """
        return self._native.sum()


class Server:
    """The object through which a round hook calls the clients. In `init`, it is `ctx.server`.

    The run's quorum, deadline and retries apply to each call. A call without a quorum raises
    `RoundFailed`. After a crash, the round is run again from its start, with the state that the
    server and the clients had at that start.
    """

    __slots__ = ("_config", "_native", "_state")

    def __init__(self, native: _native.Server) -> None:
        self._native = native
        # The state and the config are converted from Rust only if the hook reads them.
        self._state: dict[Any, Any] | None = None
        self._config: dict[str, Any] | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Server stays with the coordinator; clients get what they need from ctx")

    @property
    def round(self) -> int:
        """The round's number, counted from 1. It is 0 in `init`."""
        return self._native.round()

    @property
    def seed(self) -> int:
        """A 32-bit seed, made from the run's seed and the round's number.

        The global generators are seeded with it.
        """
        return self._native.seed()

    @property
    def clients(self) -> list[str]:
        """The names of all the run's clients.

        With an `Online` roster, these are the clients that were online when this round first asked.
        """
        return self._native.clients()

    @property
    def state(self) -> dict[Any, Any]:
        """Values that the server keeps from round to round. They are committed with the round."""
        if self._state is None:
            self._state = self._native.state()
        return self._state

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        self._native.set_state(state)
        self._state = state if isinstance(state, dict) else dict(state)

    @property
    def config(self) -> dict[str, Any]:
        """The run's config, which is committed with the round.

        Clients see a change in `ctx.config` from the next call on.
        """
        if self._config is None:
            self._config = self._native.config()
        return self._config

    @config.setter
    def config(self, config: Mapping[str, Any]) -> None:
        self._native.set_config(config)
        self._config = config if isinstance(config, dict) else dict(config)

    @property
    def last(self) -> Round | None:
        """The previous `Round`, or None. It is also available after a resume."""
        fields = self._native.last()
        return None if fields is None else Round(**fields)

    def pick(self, fraction: float | None = None) -> list[str]:
        """Returns the names of the clients that the built-in round would call.

        `fraction` is the share of the roster to pick; by default the run's `fraction`.
        """
        share = _checks.optional(_checks.number, "fraction", fraction)
        return self._native.pick(share)

    def train(
        self,
        model: Any,
        clients: Iterable[str] | None = None,
        *,
        extra: Any = None,
        check: bool = True,
    ) -> Replies:
        """Calls the clients' `train` hook with `model`, and returns their updates.

        Args:
            model: The model to send, or an `Each` of models.
            clients: The names of the clients to call; by default those of `pick()`.
            extra: A value that the clients read as `ctx.extra`, or an `Each` of values.
            check: If False, the model and the updates may be any values, of any shape.
        """
        return self._call(self._native.train, call_arguments(model, extra, clients, check))

    def evaluate(self, model: Any, clients: Iterable[str] | None = None) -> Replies:
        """Calls the clients' `evaluate` hook with `model`, and returns their scores.

        The call goes to `clients`, or by default to the run's `evaluate_fraction` of the roster.
        """
        return self._call(self._native.evaluate, call_arguments(model, None, clients))

    def ask(self, name: str, value: Any = None, clients: Iterable[str] | None = None) -> Replies:
        """Calls the query `name` with `value`, and returns the clients' answers.

        The call goes to `clients`, or by default to all clients.
        """
        name = _checks.text("a query's name", name)
        return self._call(self._native.ask, name, call_arguments(None, value, clients))

    def log(self, name: str, value: Any) -> None:
        """Records the metric `server.NAME`: a number, a list of numbers, or a pooled metric."""
        self._native.log(_checks.text("a metric's name", name), value)

    def stop(self) -> None:
        """Makes this round the run's last, even if the run is resumed."""
        self._native.stop()

    def _call(self, call: Callable[..., _native.Replies], *arguments: Any) -> Replies:
        if self._config is not None:
            self._native.set_config(self._config)
        # Dask's threads draw from `random` during a call. That must not change what the hook draws.
        state = random.getstate()
        try:
            return Replies(call(*arguments))
        finally:
            random.setstate(state)

    def _end(self, has_succeeded: bool) -> None:
        """Hands the hook's state and config to the run. Later reads go to the ended server."""
        state, config, self._state, self._config = self._state, self._config, None, None
        if has_succeeded and state is not None:
            self._native.set_state(state)
        if has_succeeded and config is not None:
            self._native.set_config(config)


class ServerOnDemand:
    """The server of `init`. It is made on first use, since making it starts the runner."""

    def __init__(self, start: _native.ServerStart) -> None:
        self._start = start
        self._server: Server | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A context can be pickled, and its copy then has no server.
        return type(None), ()

    def get(self) -> Server:
        if self._server is None:
            self._server = Server(self._start.start())
        return self._server

    def commit(self) -> None:
        if self._server is not None:
            self._server._end(has_succeeded=True)
