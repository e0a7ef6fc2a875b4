"""`Round`: what a committed round has made and measured."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from redpoll import _native


@dataclass(frozen=True, kw_only=True)
class Round:
    """A committed round.

    If it has trained more than once, `clients`, `samples`, `distances` and the `train.` metrics
    describe the last time. Under `secure` it has no `client_metrics` and no `distances`. Under
    `privacy` it has only `number`, `model`, `epsilon` and the noised and `test` metrics.
    """

    number: int
    """From 1."""
    metrics: dict[str, float]
    """`train.loss`, `evaluate.accuracy`, `test.accuracy`, ... Clients' are weighted by samples."""
    pooled: dict[str, Any] = field(default_factory=dict, repr=False)
    """The whole of each metric from `redpoll.metrics`, whose headline is in `metrics`."""
    clients: list[str] = field(repr=False)
    """The clients whose updates were combined, in the roster's order. In an asynchronous run they
    are in the order of arrival, and one can come more than once."""
    samples: int
    """The samples of those updates together."""
    client_metrics: dict[str, dict[str, float]] = field(repr=False)
    """Each client's own metrics, under the same names."""
    failures: dict[str, str]
    """The cause for each client that failed, and for `coordinator` if `test` did."""
    distances: dict[str, float] = field(repr=False)
    """How far the weights of each update lie from those of `model`."""
    seconds: float
    """How long it took."""
    clock: float | None = field(default=None, repr=False)
    """The seconds on the simulated clock at its end, in a simulation that has a `duration` or is
    asynchronous."""
    bytes_up: int = field(default=0, repr=False)
    """The bytes of the updates, extras and values that clients have sent, compressed or not."""
    bytes_down: int = field(default=0, repr=False)
    """The bytes of the models, steps, extras and values that they were sent."""
    staleness: list[int] = field(default_factory=list, repr=False)
    """In an asynchronous run, for each of `clients`, the steps since its starting model."""
    epsilon: float | None = None
    """The ε that the run has spent so far on its clients. Without `privacy`, the highest ε at
    δ = 1e-5 of the clients that report steps through `ctx.private`."""
    _model: _native.HeldModel = field(repr=False, compare=False)

    @cached_property
    def model(self) -> Any:
        """The model that the round made. It is a copy: changing it does not change the run."""
        return self._model.copy()
