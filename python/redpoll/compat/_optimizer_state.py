"""Carries PyTorch's optimisers and schedulers from one round to the next."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from redpoll._errors import BadValue


class OptimizerState:
    """The optimisers and schedulers that a round has just made.

    Loading a state dict would also bring back its settings, and so ignore a learning rate that the
    config has changed since. So the settings as they were made are saved too: what is made
    differently in this round wins, and all else goes on from where it was.
    """

    def __init__(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        self._optimizers, self._schedulers = list(optimizers), list(schedulers)
        self._initial = _as_value(self._settings())

    def _settings(self) -> dict[str, Any]:
        return {
            "groups": [
                [{k: v for k, v in group.items() if k != "params"} for group in it.param_groups]
                for it in self._optimizers
            ],
            "schedulers": [it.state_dict() for it in self._schedulers],
        }

    def _layout(self) -> str:
        optimizers = [
            f"{_class_name(it)} over {[len(group['params']) for group in it.param_groups]} tensors"
            for it in self._optimizers
        ]
        return ", ".join([*optimizers, *map(_class_name, self._schedulers)])

    def save(self) -> dict[str, Any]:
        states = [it.state_dict() for it in self._optimizers]
        return {
            "layout": self._layout(),
            "initial": self._initial,
            "settings": _as_value(self._settings()),
            "optimizers": [it | {"param_groups": _as_value(it["param_groups"])} for it in states],
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        if saved["layout"] != self._layout():
            raise BadValue(
                f"this client has trained with {saved['layout']}, but now has {self._layout()}\n"
                "  To go on with a new optimiser, name the client in --reset-state."
            )
        settings = _merged(saved["settings"], saved["initial"], self._settings())
        for index, optimizer in enumerate(self._optimizers):
            state = saved["optimizers"][index]
            groups = zip(
                state["param_groups"],
                settings["groups"][index],
                saved["initial"]["groups"][index],
                self._initial["groups"][index],
                strict=True,
            )
            merged = [
                {**last, **group, **_rescaled_rate(last, old, new)}
                for last, group, old, new in groups
            ]
            optimizer.load_state_dict({**state, "param_groups": merged})
        for scheduler, state in zip(self._schedulers, settings["schedulers"], strict=True):
            scheduler.load_state_dict(state)
            if "_last_lr" in state:
                scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]


def _class_name(value: Any) -> str:
    return type(value).__name__


def _rescaled_rate(
    last: Mapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]
) -> dict[str, Any]:
    """A group's rate at the same point of its schedule, if the rate that it starts from is new."""
    before, now = (group.get("initial_lr", group.get("lr")) for group in (old, new))
    if not before or now is None or _equal(before, now):
        return {}
    return {"lr": last["lr"] / before * now}


def _merged(last: Any, old: Any, new: Any) -> Any:
    """`last`, which began as `old`, with each part taken from `new` where that is not `old`."""
    if _equal(last, old):
        return new
    if all(isinstance(it, Mapping) for it in (last, old, new)):
        both = old.keys() & new.keys()
        return {k: _merged(v, old[k], new[k]) if k in both else v for k, v in last.items()}
    if all(isinstance(it, list) and len(it) == len(last) for it in (last, old, new)):
        return list(map(_merged, last, old, new))
    return last if _equal(old, _as_value(new)) else new


def _as_value(value: Any) -> Any:
    """A copy for `ctx.state`. Code becomes None, and `_merged` takes it from the new object."""
    if isinstance(value, Mapping):
        return {key: _as_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_as_value, value))
    if callable(value) or isinstance(value, enum.Enum):
        return None
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if hasattr(value, "clone") else value


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    if hasattr(a, "tolist") and hasattr(b, "tolist"):
        return bool(a.tolist() == b.tolist())
    return type(a) is type(b) and bool(a == b)
