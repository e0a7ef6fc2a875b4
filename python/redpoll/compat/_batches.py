"""Counts the samples in a batch, which are a client's weight in the mean."""

import dataclasses
from collections.abc import Mapping, Sized
from typing import Any

from redpoll._errors import BadValue


def batch_size(batch: Any, loader: Any, index: int) -> int:
    """The samples in the `loader`'s batch number `index`, or else the length of its first array."""
    size = _planned_size(getattr(loader, "batch_sampler", None), index) or _first_length(batch)
    if size is None:
        raise BadValue(f"cannot count the samples in a {type(batch).__name__} that holds no array")
    return size


def _planned_size(batches: Any, index: int) -> int | None:
    """The batch's size by its sampler, if known. A collate function may give a batch any shape."""
    from torch.utils.data import BatchSampler

    batches = getattr(batches, "whole_sampler", batches)
    if getattr(batches, "even_batches", False) and not batches.split_batches:
        # Accelerate fills up the last batch of each process.
        return batches.batch_size if isinstance(batches.batch_size, int) else None
    if type(batches) is BatchSampler and isinstance(batches.sampler, Sized):
        return max(0, min(batches.batch_size, len(batches.sampler) - index * batches.batch_size))
    return None


def _first_length(value: Any) -> int | None:
    if hasattr(value, "shape"):
        return int(value.shape[0]) if len(value.shape) else None
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        if value and all(isinstance(item, str) for item in value):
            return len(value)
        return next((size for size in map(_first_length, value) if size is not None), None)
    return len(value) if hasattr(value, "__len__") and not isinstance(value, str) else None
