"""Sends a ServerApp's messages through our `Server`, and gives the replies in roster order."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flwr.common.constant import ErrorCode

from redpoll._errors import RoundFailed
from redpoll._server import Each, Replies, Server
from redpoll.compat import _flower_messages as messages
from redpoll.compat import _flower_records as records
from redpoll.compat._flower_grid import Outgoing

# The encoded content of a reply, or the code and the reason of an error.
Reply = dict[str, Any] | tuple[int, str]


class Digests:
    """Hashes encoded contents. The bytes that several of them share are read once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[bytes, bytes]] = {}

    def of(self, value: Any) -> bytes:
        return hashlib.sha256(repr(self._shortened(value)).encode()).digest()

    def _shortened(self, value: Any) -> Any:
        if isinstance(value, bytes):
            if id(value) not in self._known:
                self._known[id(value)] = value, hashlib.sha256(value).digest()
            return self._known[id(value)][1]
        if isinstance(value, dict):
            return [(key, self._shortened(item)) for key, item in value.items()]
        return list(map(self._shortened, value)) if isinstance(value, list | tuple) else value


@dataclass
class Sender:
    queries: set[str]
    """The names of the ClientApp's queries."""
    weight: str
    rounds: int | None
    warn: Callable[[str], None]

    def send(
        self, server: Server, outgoing: list[Outgoing], digests: Digests
    ) -> list[tuple[int, Reply]]:
        """The reply to each message, with that message's index."""
        names = {messages.node_id(name): name for name in server.clients}
        absent: Reply = ErrorCode.NODE_UNAVAILABLE, "the run has no such node"
        replies: dict[int, Reply] = dict.fromkeys(range(len(outgoing)), absent)
        for query, indices in _batches(outgoing, names):
            sent = {name: self._message(outgoing[index]) for name, index in indices.items()}
            try:
                if query is None:
                    found = self._train(server, sent, digests)
                else:
                    found = self._ask(server, query, sent, digests)
            except RoundFailed as failed:
                raise _explained(failed) from None
            replies |= {indices[name]: reply for name, reply in found.items()}
        order = {node: index for index, node in enumerate(names)}
        return sorted(replies.items(), key=lambda it: order.get(outgoing[it[0]].node, len(order)))

    def _message(self, it: Outgoing) -> dict[str, Any]:
        return messages.message(it.type, it.group, it.content, self.weight, self.rounds)

    def _train(self, server: Server, sent: dict[str, Any], digests: Digests) -> dict[str, Reply]:
        parts = {name: messages.split_arrays(message) for name, message in sent.items()}
        extras = _each({name: rest for name, (rest, _) in parts.items()}, digests)
        models = _each({name: arrays for name, (_, arrays) in parts.items()}, digests)

        def read(update: Any) -> Any:
            # The run has applied --max-samples to the update's count, but not to the reply's own.
            messages.limit_samples(update.model["content"], self.weight, update.samples)
            return update.model["content"]

        return self._read(server.train(models, extra=extras, check=False), list(sent), read)

    def _ask(
        self, server: Server, query: str, sent: dict[str, Any], digests: Digests
    ) -> dict[str, Reply]:
        if query == messages.EVALUATE and query not in self.queries:
            lack = ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "the ClientApp has no evaluate function"
            return dict.fromkeys(sent, lack)

        def read(value: Any) -> Any:
            if value["has changed state"]:
                handler = query.removeprefix("flower.") if "." in query else f"query {query}"
                self.warn(f"the ClientApp's {handler} changes context.state, which only train can")
            return value["content"]

        failed: dict[str, Reply] = {}
        while rest := {name: message for name, message in sent.items() if name not in failed}:
            try:
                replies = server.ask(query, _each(rest, digests))
            except RoundFailed as error:
                # A failed evaluation must not fail the round. The failed call has dropped the other
                # clients' replies, so they are asked again.
                if query != messages.EVALUATE or not error.failures.keys() & rest.keys():
                    raise
                failed |= {name: _failure(cause) for name, cause in error.failures.items()}
            else:
                return failed | self._read(replies, list(rest), read)
        return failed

    def _read(
        self, replies: Replies, names: list[str], read: Callable[[Any], Any]
    ) -> dict[str, Reply]:
        failures = replies.failures
        found = {name: _failure(failures.get(name, "it has not replied")) for name in names}
        for name, reply in replies.items():
            try:
                content = read(reply)
                found[name] = records.encode_all(records.decode_all(content))
            except (TypeError, ValueError, LookupError, AttributeError):
                self.warn(f"the reply of client {name} is no Flower message, so it gets an error")
                found[name] = _failure("its reply is no Flower message")
        return found


def _explained(failed: RoundFailed) -> RoundFailed:
    if not any("SiteCannotCombine" in cause for cause in failed.failures.values()):
        return failed
    why = (
        "The ServerApp's own code needs each client's reply, and a site gives only their "
        "aggregate. Give --strategy to train without that code, or let those clients join directly."
    )
    return RoundFailed(f"{failed}\n  {why}", failed.round, failed.failures)


def _failure(cause: str) -> Reply:
    return ErrorCode.CLIENT_APP_RAISED_EXCEPTION, cause


def _each(values: dict[str, Any], digests: Digests) -> Each:
    """Equal values become one object, which is then converted and sent once."""
    shared: dict[bytes, Any] = {}
    return Each({name: shared.setdefault(digests.of(it), it) for name, it in values.items()})


def _batches(
    outgoing: list[Outgoing], names: dict[int, str]
) -> list[tuple[str | None, dict[str, int]]]:
    """The calls that carry the messages: each one's query, and its message for each client.

    A client gets its messages in their order, and one in each call.
    """
    batches: list[tuple[str | None, dict[str, int]]] = []
    first_free: dict[int, int] = {}
    for index, message in enumerate(outgoing):
        if message.node not in names:
            continue
        query, at = messages.query_for(message.type), first_free.get(message.node, 0)
        while at < len(batches) and batches[at][0] != query:
            at += 1
        if at == len(batches):
            batches.append((query, {}))
        batches[at][1][names[message.node]], first_free[message.node] = index, at + 1
    return batches
