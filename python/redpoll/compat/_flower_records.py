"""Converts between Flower's records, and models and values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

_SCALARS = (bool, int, float, str, bytes)


def _named(model: Any) -> dict[str, Any]:
    if not isinstance(model, Mapping):
        model = dict(enumerate(model if isinstance(model, list | tuple) else [model]))
    return {str(name): np.asarray(tensor) for name, tensor in model.items()}


def to_record(model: Any) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in _named(model).items()})


def to_model(record: ArrayRecord) -> dict[str, Any]:
    return {name: array.numpy() for name, array in record.items()}


def to_list(record: ArrayRecord) -> list[Any]:
    # An empty list is sent as one array without data.
    return [array.numpy() for array in record.values() if array.data]


def like(model: Any, record: ArrayRecord, by_place: bool) -> dict[str, Any]:
    """A reply's arrays, with the names and dtypes of `model` where Flower would not mind."""
    named, arrays = _named(model), to_model(record)
    if by_place and len(arrays) == len(named):
        arrays = dict(zip(named, arrays.values(), strict=True))
    for name in named.keys() & arrays.keys():
        array, dtype = arrays[name], named[name].dtype
        if dtype.kind == "f" or np.array_equal(array, np.rint(array)):
            arrays[name] = array.astype(dtype, copy=False)
    return arrays


def numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that have a mean. A list's items become `name.0`, `name.1`, ..."""
    found = {}
    for name, value in metrics.items():
        if isinstance(value, list):
            found.update(numbers({f"{name}.{index}": item for index, item in enumerate(value)}))
        elif isinstance(value, int | float):
            found[name] = float(value)
    return found


def flat(config: Mapping[str, Any], with_lists: bool = False) -> dict[str, Any]:
    """The entries that Flower's configs can hold. A dict's become `name.key`."""
    found: dict[str, Any] = {}
    for name, value in config.items():
        kinds = set(map(type, value)) if with_lists and isinstance(value, list) else {object}
        if isinstance(value, _SCALARS) or (len(kinds) <= 1 and kinds <= set(_SCALARS)):
            found[str(name)] = value
        elif isinstance(value, dict) and name != "flower.server":
            found |= flat({f"{name}.{key}": item for key, item in value.items()}, with_lists)
    return found


def state_from_flower(state: RecordDict) -> dict[str, Any]:
    saved: dict[str, Any] = {}
    for name, record in state.items():
        if isinstance(record, ArrayRecord):
            arrays = {k: (a.dtype, tuple(a.shape), a.stype, a.data) for k, a in record.items()}
            saved[name] = ("arrays", arrays)
        else:
            saved[name] = (
                "metrics" if isinstance(record, MetricRecord) else "config",
                dict(record),
            )
    return saved


def state_to_flower(saved: Mapping[str, Any]) -> RecordDict:
    state = RecordDict()
    for name, (kind, entries) in saved.items():
        if kind == "arrays":
            state[name] = ArrayRecord({key: Array(*fields) for key, fields in entries.items()})
        else:
            state[name] = (MetricRecord if kind == "metrics" else ConfigRecord)(entries)
    return state
