"""Converts between Flower's records, and models and values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

# The entry of `ctx.config` with what a project's ServerApp sends its clients.
SERVER_ENTRY = "flower.server"

_SCALARS = (bool, int, float, str, bytes)
_NPY = b"\x93NUMPY"


def named(model: Any) -> dict[str, Any]:
    if not isinstance(model, Mapping):
        model = dict(enumerate(model if isinstance(model, list | tuple) else [model]))
    return {str(name): np.asarray(tensor) for name, tensor in model.items()}


def to_record(model: Any) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in named(model).items()})


def to_model(record: ArrayRecord) -> dict[str, Any]:
    return {name: array.numpy() for name, array in record.items()}


def to_list(record: ArrayRecord) -> list[Any]:
    # An empty list is sent as one array without data.
    return [array.numpy() for array in record.values() if array.data]


def to_model_like(model: Any, record: ArrayRecord, by_position: bool) -> dict[str, Any]:
    """A reply's arrays in the dtypes of `model`, unless a fraction would become an integer.

    With `by_position`, they also take the names of `model`, in order.
    """
    sent, arrays = named(model), to_model(record)
    if by_position and len(arrays) == len(sent):
        arrays = dict(zip(sent, arrays.values(), strict=True))
    for name in sent.keys() & arrays.keys():
        array, dtype = arrays[name], sent[name].dtype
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
    """The entries that Flower's configs can hold. A nested dict's become `name.key`."""
    found: dict[str, Any] = {}
    for name, value in config.items():
        kinds = set(map(type, value)) if with_lists and isinstance(value, list) else {object}
        if isinstance(value, _SCALARS) or (len(kinds) <= 1 and kinds <= set(_SCALARS)):
            found[str(name)] = value
        elif isinstance(value, dict) and name != SERVER_ENTRY:
            found |= flat({f"{name}.{key}": item for key, item in value.items()}, with_lists)
    return found


def model_of(record: ArrayRecord) -> dict[str, Any]:
    """A strategy's arrays as a run's model: tensors if all of them are, and otherwise bytes."""
    arrays = {name: array for name, array in record.items() if array.data}
    # The older style may label any bytes as NumPy's.
    if all(a.stype == "numpy.ndarray" and a.data.startswith(_NPY) for a in arrays.values()):
        model = {name: array.numpy() for name, array in arrays.items()}
        if all(array.dtype.kind in "biuf" for array in model.values()):
            return model
    return {name: array.data for name, array in arrays.items()}


def encode(record: Any) -> tuple[str, dict[str, Any]]:
    """A record as plain values: its kind, and its entries."""
    if isinstance(record, ArrayRecord):
        return "arrays", {k: (a.dtype, tuple(a.shape), a.stype, a.data) for k, a in record.items()}
    kind = "metrics" if isinstance(record, MetricRecord) else "config"
    return kind, _with_own_lists(record)


def decode(kind: str, entries: Mapping[str, Any]) -> Any:
    if kind == "arrays":
        return ArrayRecord({key: Array(*fields) for key, fields in entries.items()})
    return (MetricRecord if kind == "metrics" else ConfigRecord)(_with_own_lists(entries))


def _with_own_lists(entries: Mapping[str, Any]) -> dict[str, Any]:
    """A project may change a record's lists in place, which must not reach what was stored."""
    return {key: list(it) if isinstance(it, list) else it for key, it in entries.items()}


def encode_all(records: RecordDict) -> dict[str, Any]:
    return {name: encode(record) for name, record in records.items()}


def decode_all(encoded: Mapping[str, Any]) -> RecordDict:
    return RecordDict({name: decode(*record) for name, record in encoded.items()})
