"""`Round`: what a committed round has made and measured."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from redpoll import _native


@dataclass(frozen=True, kw_only=True)
class Round:
    """The results of a committed round. `Run.rounds` yields one for each round.

    If a round hook has called `train` more than once, `clients`, `samples`, `distances` and the
    `train.` metrics describe the last call.

    Under `secure`, a round has no `client_metrics` and no `distances`. Under `privacy`, it has only
    `number`, `model`, `epsilon`, the noised metrics and the `test` metrics.
    """

    number: int
    """The round's number, counted from 1."""
    metrics: dict[str, float]
    """The metrics by name, such as `train.loss`, `evaluate.accuracy` and `test.accuracy`. A metric
    that clients report is their mean, weighted by samples."""
    pooled: dict[str, Any] = field(default_factory=dict, repr=False)
    """The whole object of each metric from `redpoll.metrics`. Its headline number is in
    `metrics`."""
    clients: list[str] = field(repr=False)
    """The clients whose updates were combined, in the roster's order. In an asynchronous run they
    are in the order of arrival, and a client can appear more than once."""
    samples: int
    """The total samples of the updates that were combined."""
    client_metrics: dict[str, dict[str, float]] = field(repr=False)
    """Each client's own metrics, under the same names as in `metrics`."""
    failures: dict[str, str]
    """The cause for each client that failed. A failure of `test` is listed under `coordinator`."""
    distances: dict[str, float] = field(repr=False)
    """For each client, the Euclidean distance of its update's weights from those of `model`."""
    seconds: float
    """How long the round took."""
    clock: float | None = field(default=None, repr=False)
    """The seconds on the simulated clock when the round ended. It is None unless the run is a
    simulation that has a `duration` hook or is asynchronous."""
    bytes_up: int = field(default=0, repr=False)
    """The bytes of the updates, extras and values that clients have sent, compressed or not."""
    bytes_down: int = field(default=0, repr=False)
    """The bytes of the models, steps, extras and values that were sent to clients."""
    staleness: list[int] = field(default_factory=list, repr=False)
    """In an asynchronous run, the age of each update in steps, in the order of `clients`. The age
    counts from the model that the client started with."""
    epsilon: float | None = None
    """The ε that the run has spent so far on its clients. Without `privacy`, the highest ε at
    δ = 1e-5 of the clients that report steps through `ctx.private`."""
    _model: _native.HeldModel = field(repr=False, compare=False)

    @cached_property
    def model(self) -> Any:
        """The model that the round made. It is a copy: changing it does not change the run."""
        return self._model.copy()
