"""`Update` and `Score`, which the hooks `train` and `evaluate` return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Update:
    """A model, and the weight that it carries."""

    model: Any
    """A mapping of names to NumPy arrays or PyTorch tensors, a list of them, one, or a path."""
    samples: int
    """How many samples it was trained on: a positive integer."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, or lists of them. An aggregate has the finite ones' means, weighted by samples."""


@dataclass(frozen=True)
class Score:
    """How a model did on one client's data."""

    samples: int
    """How many samples it was tried on: the weight of the metrics."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
