"""`Update` and `Score`, which the hooks `train` and `evaluate` return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Update:
    """A trained model and its weight, as the `train` hook returns them."""

    model: Any
    """Arrays of NumPy, PyTorch or JAX, in any dicts, lists and tuples; or a checkpoint's path."""
    samples: int
    """How many samples the model was trained on. This positive integer is the update's weight."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Metrics by name: numbers, lists of numbers, or objects from `redpoll.metrics`. The result of
    an aggregation has their means and sums."""
    extra: Any = None
    """Any value that travels along with the model. `Replies.sum` adds up the clients' extras."""
    client: str | None = None
    """The client's name. Redpoll sets it on the updates that it gives to a round or a strategy."""


@dataclass(frozen=True)
class Score:
    """How well a model did on one client's data, as the `evaluate` hook returns it."""

    samples: int
    """How many samples the model was scored on. This number is the weight of the metrics."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Metrics by name: numbers, lists of numbers, or objects from `redpoll.metrics`."""
