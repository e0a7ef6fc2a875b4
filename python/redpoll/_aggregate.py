"""Combining models."""

import warnings
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Self

from redpoll import _checks, _native
from redpoll._update import Update
from redpoll.strategies import Strategy, _spec


def _options(
    strategy: str | Strategy = "fedavg",
    model: Any = None,
    buffers: Iterable[str | int] | None = None,
    threads: int | None = None,
    memory: int | None = None,
    spill_dir: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    return {
        "strategy": _spec(strategy),
        "model": model,
        "buffers": _checks.buffers(buffers),
        "threads": None if threads is None else _checks.count("threads", threads, least=1),
        "memory": _checks.optional(_checks.count, "memory", memory),
        "spill_dir": _checks.path("spill_dir", spill_dir),
    }


def _warn(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=3)


def aggregate(
    updates: Iterable[Update | tuple[Any, int]],
    strategy: str | Strategy = "fedavg",
    *,
    model: Any = None,
    buffers: Iterable[str | int] | None = None,
    threads: int | None = None,
    spill_dir: str | PathLike[str] | None = None,
) -> Update:
    """Combines `updates` in their order, and returns the result as an `Update`.

    The updates are neither copied nor changed.

    Args:
        updates: `Update` objects, or pairs of `(model, samples)`. A model may be the path of a
            checkpoint.
        strategy: How to combine them: `"name"`, `"name:key=value,..."`, or an object from
            `redpoll.strategies`.
        model: The current model. The updates must match it, and a server optimiser steps from it.
        buffers: Globs or indices of more tensors to treat as buffers. A server optimiser gives a
            buffer the plain weighted mean.
        threads: How many threads to use; by default one for each core. The result does not depend
            on this number.
        spill_dir: The folder in which compressed files and PyTorch files are unpacked.

    Raises:
        BadUpdate: An update does not match, or holds a NaN.
    """
    options = _options(strategy, model, buffers, threads, None, spill_dir)
    result, messages = _native.aggregate(updates, options)
    _warn(messages)
    return result


class Aggregator:
    """Collects updates as they arrive, and keeps a strategy's state from round to round.

    Call `contribute` for each update, and then `aggregate` to end the round. Threads may share an
    aggregator.

    `strategy`, `model`, `buffers` and `threads` mean the same as for `redpoll.aggregate`.

    Args:
        memory: How many bytes of updates to keep in memory; 128 MiB by default.
        spill_dir: The folder in which further updates wait; by default the system's temporary
            folder.
    """

    def __init__(
        self,
        strategy: str | Strategy = "fedavg",
        model: Any = None,
        *,
        buffers: Iterable[str | int] | None = None,
        threads: int | None = None,
        memory: int | None = None,
        spill_dir: str | PathLike[str] | None = None,
    ) -> None:
        options = _options(strategy, model, buffers, threads, memory, spill_dir)
        self._native = _native.Aggregator(options, None)
        _warn(self._native.warnings())

    def contribute(
        self,
        peer: str,
        model: Any,
        samples: int | None = None,
        metrics: Mapping[str, float] | None = None,
    ) -> None:
        """Checks an update, and adds a copy of it to the open round.

        The update replaces any that `peer` has already given in this round. If you leave out
        `samples`, pass a whole `Update` as `model`.

        Raises:
            BadUpdate: The update is refused. The round stays as it was.
        """
        whole = samples is None and metrics is None and isinstance(model, Update | tuple)
        update = model if whole else (model, samples, metrics)
        _warn(self._native.contribute(_checks.text("peer", peer), update))

    def aggregate(self) -> Update:
        """Combines the open round's updates, returns the result, and starts an empty round.

        After an error, the round is still open.
        """
        return self._native.aggregate()

    def clear(self) -> None:
        """Drops the open round's updates."""
        self._native.clear()

    @property
    def peers(self) -> list[str]:
        """The peers that have contributed to the open round, in the order of combining."""
        return self._native.peers()

    @property
    def model(self) -> Any:
        """A copy of the current model; None if the aggregator was given none."""
        held = self._native.model()
        return None if held is None else held.copy()

    def snapshot(self) -> bytes:
        """Returns the strategy, its state, the model and the open round's updates as bytes.

        `Aggregator.restore` makes an aggregator from those bytes.
        """
        return self._native.snapshot()

    @classmethod
    def restore(
        cls,
        snapshot: bytes,
        *,
        threads: int | None = None,
        memory: int | None = None,
        spill_dir: str | PathLike[str] | None = None,
    ) -> Self:
        """Returns an aggregator in the state that `snapshot` has recorded.

        If it used a strategy of your own, register that strategy first.
        """
        aggregator = cls.__new__(cls)
        options = _options(threads=threads, memory=memory, spill_dir=spill_dir)
        aggregator._native = _native.Aggregator(options, bytes(memoryview(snapshot)))
        return aggregator
