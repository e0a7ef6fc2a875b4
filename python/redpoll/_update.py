"""`Update` and `Score`, which the hooks `train` and `evaluate` return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Update:
    """A model, and the weight that it carries."""

    model: Any
    """Arrays of NumPy, PyTorch or JAX, in any dicts, lists and tuples; or a checkpoint's path."""
    samples: int
    """How many samples it was trained on: a positive integer."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, lists of them, or `redpoll.metrics`. An aggregate has their means and sums."""
    extra: Any = None
    """Any value that travels beside the model. `Replies.sum` adds them up."""
    client: str | None = None
    """Whose it is. Redpoll sets this on the updates that it gives to a round or a strategy."""


@dataclass(frozen=True)
class Score:
    """How a model did on one client's data."""

    samples: int
    """How many samples it was tried on: the weight of the metrics."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
