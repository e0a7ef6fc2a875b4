"""The form in which a ServerApp's own messages, and the replies to them, travel in our calls.

A `train` message goes in a `train`, since only that keeps a client's state. Every other goes in a
query, since a `Score` could not hold all that a reply may have.
"""

import hashlib
import math
from typing import Any

import numpy as np

from redpoll._errors import SafeError
from redpoll.compat import _flower_records as records

ROUNDS = "num-server-rounds"
LEGACY_TYPES = ("evaluate", "get_parameters", "get_properties")
EVALUATE = "flower.evaluate"

_MARK = "flower.message"
_VERSION = 1


def node_id(client: str) -> int:
    return int.from_bytes(hashlib.sha256(client.encode()).digest()[:7])


def query_for(message_type: str) -> str | None:
    """The query that carries messages of this type, or None if a `train` does."""
    category, _, action = message_type.partition(".")
    if category == "train":
        return None
    # An action's name has no dot, so it is never one of ours.
    return action or "default" if category == "query" else f"flower.{category}"


def message(
    kind: str, group: str, content: dict[str, Any], weight: str, rounds: int | None
) -> dict[str, Any]:
    """`weight` is the metric that counts samples, and `rounds` the client's `num-server-rounds`."""
    fields = {"type": kind, "group": group, "content": content, "weight": weight, "rounds": rounds}
    return {_MARK: _VERSION, **fields}


def is_message(value: Any) -> bool:
    """Whether `value` is a ServerApp's own message. One of a later version is an error."""
    if not isinstance(value, dict) or _MARK not in value:
        return False
    if value[_MARK] != _VERSION:
        # The text of any other exception would stay at the worker.
        raise SafeError(
            f"the run's Flower message has version {value[_MARK]!r}, and this worker reads only "
            f"version {_VERSION}: upgrade Redpoll at the worker"
        )
    return True


def split_arrays(whole: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A message without its arrays, and those. Clients with different configs can share them."""
    arrays = {name: it for name, it in whole["content"].items() if it[0] == "arrays"}
    rest = {name: None if name in arrays else it for name, it in whole["content"].items()}
    return {**whole, "content": rest}, arrays


def join_arrays(rest: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    return {**rest, "content": {name: it or arrays[name] for name, it in rest["content"].items()}}


def _counted_in(content: dict[str, Any], weight: str) -> tuple[dict[str, Any], str] | None:
    """The entries and the key under which a reply counts its samples, in either style."""
    for name, (kind, entries) in content.items():
        key = "num_examples" if name.endswith("res.num_examples") else weight
        if kind == "metrics" and isinstance(count := entries.get(key), int | float):
            return (entries, key) if 0 <= count < 2**53 else None
    return None


def summary(content: dict[str, Any], weight: str) -> tuple[int | None, dict[str, float]]:
    """A reply's samples if it counts them, and its other numbers, for the history."""
    found = _counted_in(content, weight)
    metrics: dict[str, Any] = {}
    for name, (kind, entries) in content.items():
        if kind == "metrics" or name == "fitres.metrics":
            metrics |= entries
    if found is None:
        return None, records.numbers(metrics)
    entries, key = found
    del metrics[key]
    return math.ceil(entries[key]), records.numbers(metrics)


def limit_samples(content: dict[str, Any], weight: str, most: int) -> None:
    if found := _counted_in(content, weight):
        entries, key = found
        entries[key] = min(entries[key], most)


def query_reply(
    content: dict[str, Any], sent: dict[str, Any], has_changed_state: bool
) -> dict[str, Any]:
    reply = {"content": content, "has changed state": has_changed_state}
    samples, _ = summary(content, sent["weight"])
    # Scores and models rest on samples, also if they don't say on how many.
    if samples is not None or query_for(sent["type"]) in (EVALUATE, "flower.get_parameters"):
        # A worker's --min-samples finds a query's count only in a pooled metric. This is the stored
        # form of one, which needs no list with an item for each sample.
        counts = {"labels": ["samples"], "counts": np.array([samples or 1], np.int64), "missing": 0}
        reply["samples"] = {"redpoll.metrics": "Counts", **counts}
    return reply
