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
    """Combines `updates` in their order. They are borrowed: neither copied nor changed.

    Args:
        updates: `Update`s or pairs (model, samples). A model may be the path of a checkpoint.
        strategy: `name`, `name:key=value,...`, or an object from `redpoll.strategies`.
        model: What the updates must match, and what a server optimiser steps from.
        buffers: Globs or indices of more tensors that a server optimiser leaves to the mean.
        threads: By default one for each core. The result is the same.
        spill_dir: Where compressed and PyTorch files are unpacked.

    Raises:
        BadUpdate: An update does not match, or holds a NaN.
    """
    options = _options(strategy, model, buffers, threads, None, spill_dir)
    result, messages = _native.aggregate(updates, options)
    _warn(messages)
    return result


class Aggregator:
    """Takes updates as they come, and keeps a strategy's state from round to round.

    The arguments are those of `aggregate`. Updates beyond `memory` bytes (128 MiB by default) wait
    in `spill_dir`, or in the system's temporary folder. Threads may share an aggregator.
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
        """Checks and copies an update, in place of any that `peer` gave before in this round.

        Without `samples`, `model` is a whole `Update`.

        Raises:
            BadUpdate: It is refused, and the round stays as it was.
        """
        whole = samples is None and metrics is None and isinstance(model, Update | tuple)
        update = model if whole else (model, samples, metrics)
        _warn(self._native.contribute(_checks.text("peer", peer), update))

    def aggregate(self) -> Update:
        """Ends the round; the next one starts empty. After an error the round is still open."""
        return self._native.aggregate()

    def clear(self) -> None:
        """Drops the open round's updates."""
        self._native.clear()

    @property
    def peers(self) -> list[str]:
        """Who has contributed to the open round, in the order in which they are combined."""
        return self._native.peers()

    @property
    def model(self) -> Any:
        """A copy of the current model; None if the aggregator was given none."""
        held = self._native.model()
        return None if held is None else held.copy()

    def snapshot(self) -> bytes:
        """The strategy, its state, the model and the open round's updates."""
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
        """The aggregator that gave `snapshot`. A strategy of your own must be registered first."""
        aggregator = cls.__new__(cls)
        options = _options(threads=threads, memory=memory, spill_dir=spill_dir)
        aggregator._native = _native.Aggregator(options, bytes(memoryview(snapshot)))
        return aggregator
