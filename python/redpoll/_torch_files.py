"""Finds the weights in a file of `torch.save`, and writes a model as one."""

import collections
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from redpoll._torch_pickle import Inert, NotWeights, Unmade, opened

# Where training scripts put the weights, beside such things as the epoch and the optimiser.
_WRAPPERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
# A module's own extra state, and the states of generators, are no models.
_NEVER_WEIGHTS = re.compile(r"_extra_state$|(?<![a-z])rngs?(?![a-z])|random_?states?$", re.I)
_SAVE_WEIGHTS = "save its weights with torch.save(model.state_dict(), PATH)"
# A pickle can hold itself, or name one list a billion times in a few bytes.
_MAX_DEPTH, _MAX_ITEMS = 32, 1 << 21


def load(path: Path, entry: str | None) -> Any:
    try:
        with opened(path) as found, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")
            # A file may hold long lists beside its weights, so the search's limit grows with it.
            room = iter(range(_MAX_ITEMS + 8 * path.stat().st_size))
            weights = _weights(found, path, room) if entry is None else _named(found, entry)
            return _made(weights, (), iter(range(_MAX_ITEMS)))
    except NotWeights as error:
        raise ValueError(str(error)) from None
    except (OSError, Warning):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(f"truncated or damaged: {cause}") from None


def _entries(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict, or of an object of one of its subclasses."""
    if isinstance(value, dict):
        return value
    return vars(value).get("entries") if isinstance(value, Inert) else None


def _items(value: Any) -> dict[Any, Any]:
    """The entries of a dict, or the items of a list by their indices."""
    if isinstance(value, Inert) and _entries(value) is None:
        value = vars(value).get("arguments")
    return dict(enumerate(value)) if isinstance(value, list | tuple) else _entries(value) or {}


def _count_item(room: Iterator[int]) -> None:
    """Spends one item of `room`, which yields once for each item that may still be visited."""
    if next(room, None) is None:
        raise NotWeights(f"it has over {_MAX_ITEMS} items, counting each time that one is named")


def _is_module(value: Any) -> bool:
    return isinstance(value, Inert) and bool(vars(value).get("is_module"))


def _is_numpy_array(value: Any) -> bool:
    # A pickle makes one with `multiarray._reconstruct`, whose name its stand-in has.
    return type(value).__name__.endswith("multiarray._reconstruct")


def _possible_weights(value: Any, room: Iterator[int]) -> list[Any]:
    """What may be weights in `value`: tensors, modules, and NumPy's arrays in dicts.

    An optimiser's state has none.
    """
    found, waiting, seen = [], [value], set()
    while waiting:
        value = waiting.pop()
        _count_item(room)
        if isinstance(value, Unmade) or _is_module(value):
            found.append(value)
        elif id(value) not in seen and "param_groups" not in (items := _items(value)):
            seen.add(id(value))
            waiting.extend(dict.values(items))
            in_a_dict = dict.values(_entries(value) or {})
            found.extend(filter(_is_numpy_array, in_a_dict))
    return found


def _weights(found: Any, path: Path, room: Iterator[int]) -> Any:
    """The entry that is the model: one with a usual name, or the only one with tensors."""
    prefix = ""
    for _ in range(_MAX_DEPTH):
        is_a_sequence = isinstance(found, list | tuple)
        entries = _items(found) if is_a_sequence else _entries(found) or {}
        if dict.keys(entries) == {"state", "param_groups"}:
            raise NotWeights("it holds only an optimiser's state, and no weights")
        held = {
            key: weights
            for key, value in dict.items(entries)
            if not _NEVER_WEIGHTS.search(str(key)) and (weights := _possible_weights(value, room))
        }
        inner = [key for key in held if not isinstance(entries[key], Unmade)]
        if not inner:
            break
        usual = [key for key in _WRAPPERS if key in inner]
        # A state dict beside its pickled module is what can be read.
        key = min(usual or inner, key=lambda key: _is_module(entries[key]))
        if not usual and len(held) > 1:
            listed = ", ".join(f"{prefix}{key}" for key in list(held)[:8])
            raise NotWeights(
                f"several entries hold tensors ({listed}): name the one with the weights, as in "
                f"{path.name}#{prefix}{key}, or take them all with {path.name}#{prefix[:-1]}"
            )
        # Scalars are such things as the best loss.
        others = [
            other
            for other in held
            if other != key
            and any(isinstance(it, Unmade) and not it.is_bare_scalar for it in held[other])
        ]
        if others and not _is_module(entries[key]):
            # The caller may be the `redpoll` command, so a file and a line would not help.
            warnings.warn_explicit(
                f"{path} has weights in {prefix}{key}, which are read, and in {prefix}{others[0]}: "
                f"name one, as in {path.name}#{prefix}{key}",
                UserWarning,
                "redpoll",
                0,
            )
        found, prefix = entries[key], f"{prefix}{key}."
    return found


def _named(found: Any, entry: str) -> Any:
    """What `entry` leads to. A key may itself have dots."""
    rest = entry
    while rest:
        entries = {str(key): value for key, value in dict.items(_items(found))}
        fitting = [key for key in entries if f"{rest}.".startswith(f"{key}.")]
        if not fitting:
            raise NotWeights(
                f"it has no entry {entry}, but {', '.join(list(entries)[:8]) or 'none'}"
            )
        key = max(fitting, key=len)
        found, rest = entries[key], rest[len(key) + 1 :]
    return found


def _made(value: Any, path: tuple[Any, ...], room: Iterator[int]) -> Any:
    """`value` with its tensors read."""
    if len(path) > _MAX_DEPTH:
        raise NotWeights(f"it is nested over {_MAX_DEPTH} deep")
    _count_item(room)
    if isinstance(value, list | tuple):
        items = (_made(item, (*path, index), room) for index, item in enumerate(value))
        return list(items) if isinstance(value, list) else tuple(items)
    if (entries := _entries(value)) is not None:
        made = {key: _made(item, (*path, key), room) for key, item in dict.items(entries)}
        if not isinstance(value, collections.OrderedDict):
            return made
        ordered = collections.OrderedDict((key, made[key]) for key in value)
        if "_metadata" in vars(value):
            _count_nested_items(vars(value)["_metadata"], room)
            vars(ordered)["_metadata"] = vars(value)["_metadata"]
        return ordered
    if isinstance(value, Unmade):
        try:
            return value.make()
        except NotWeights as error:
            raise NotWeights(f"tensor {'.'.join(map(str, path)) or 0} is {error}") from None
    if isinstance(value, Inert | type):
        name = ".".join(map(str, path))
        kind = (value if isinstance(value, type) else type(value)).__name__
        what = f"{name} is a pickled object" if path else "a whole pickled module or object"
        advice = _SAVE_WEIGHTS
        if "_extra_state" in name:
            advice = "have get_extra_state give only tensors, numbers and strings"
        elif kind.startswith("numpy."):
            advice = "save NumPy's arrays as tensors, or with np.savez"
        raise NotWeights(f"{what} ({kind}), never loaded: {advice}")
    return value


def _count_nested_items(value: Any, room: Iterator[int]) -> None:
    waiting = [value]
    while waiting:
        for item in dict.values(_items(waiting.pop())):
            _count_item(room)
            waiting.append(item)


def save(model: Any, ties: list[tuple[int, int]], descriptor: int) -> None:
    """`ties` has pairs of tensors, by their indices, that are to share their memory."""
    tensors = list(_tensors(model))
    for later, first in ties:
        if tensors[later].layout == tensors[first].layout == torch.strided:
            tensors[later].set_(tensors[first])
    with open(descriptor, "wb", closefd=False) as file:
        try:
            torch.save(_without_named_tuples(model), file)
        except RuntimeError as error:
            # PyTorch wraps the `OSError` of a failed write in an error of its own.
            raise error.__context__ or error from None


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _without_named_tuples(value: Any) -> Any:
    """`value` with its named tuples as dicts, since `torch.load` refuses unknown classes."""
    if hasattr(value, "_fields"):
        value = dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return type(value)(map(_without_named_tuples, value))
    if isinstance(value, dict):
        value.update({key: _without_named_tuples(item) for key, item in value.items()})
    return value
