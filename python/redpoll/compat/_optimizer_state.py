"""Carries PyTorch's optimisers and schedulers from one round to the next."""

import enum
import warnings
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
            "schedulers": [_scheduler_state(it) for it in self._schedulers],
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
        replayed = self._replay_changed_schedules(saved)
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
            if any(_steers(scheduler, optimizer) for scheduler in replayed):
                merged = list(map(dict.__or__, merged, self._settings()["groups"][index]))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*casts non-step state", FutureWarning)
                optimizer.load_state_dict({**state, "param_groups": merged})
            _restore_dtypes(optimizer, state)
        for scheduler, state in zip(self._schedulers, settings["schedulers"], strict=True):
            if scheduler not in replayed:
                _load_scheduler(scheduler, state)

    def _replay_changed_schedules(self, saved: Mapping[str, Any]) -> list[Any]:
        """Steps each scheduler with changed settings to its saved position, and gives those.

        Many schedulers compute each rate from the last, so a loaded rate of 0 would stay 0.
        """
        old, new, last = (
            it["schedulers"] for it in (saved["initial"], self._initial, saved["settings"])
        )
        replayed: list[Any] = []
        for optimizer in self._optimizers:
            own = {at: it for at, it in enumerate(self._schedulers) if _steers(it, optimizer)}
            is_same = all(_equal(old[at], new[at]) for at in own)
            if is_same or not all(map(_can_replay, own.values())):
                continue
            with warnings.catch_warnings(action="ignore"):
                for at, scheduler in own.items():
                    for _ in range(_position(last[at]) - _position(old[at])):
                        scheduler.step()
            replayed.extend(own.values())
        return replayed


def _restore_dtypes(optimizer: Any, saved: Mapping[str, Any]) -> None:
    """Loading rounds a state to its parameter's dtype, and Adafactor's is wider than that."""
    for group, old in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], old["params"], strict=True):
            for key, value in saved["state"].get(index, {}).items():
                loaded = optimizer.state[parameter].get(key)
                if hasattr(value, "to") and hasattr(loaded, "to") and loaded.dtype != value.dtype:
                    optimizer.state[parameter][key] = value.to(loaded.device, copy=True)


def _steers(scheduler: Any, optimizer: Any) -> bool:
    steered = getattr(scheduler, "optimizer", None)
    return any(it is optimizer for it in (steered, getattr(steered, "optimizer", None)))


def _can_replay(scheduler: Any) -> bool:
    """Whether `scheduler` is one of PyTorch's own whose steps need no metric."""
    kind = type(scheduler)
    return kind.__module__ == "torch.optim.lr_scheduler" and kind.__name__ != "ReduceLROnPlateau"


def _position(state: Mapping[str, Any]) -> int:
    # A ChainedScheduler leaves the counting to its parts.
    return int(state["last_epoch"]) if "last_epoch" in state else _position(state["_schedulers"][0])


def _is_scheduler(value: Any) -> bool:
    return hasattr(value, "optimizer") and hasattr(value, "state_dict")


def _scheduler_state(scheduler: Any) -> dict[str, Any]:
    """The scheduler's state dict, with those of any inner schedulers, as in a warm-up wrapper."""
    state = scheduler.state_dict()
    return {key: _scheduler_state(it) if _is_scheduler(it) else it for key, it in state.items()}


def _load_scheduler(scheduler: Any, state: Mapping[str, Any]) -> None:
    held = {key: it for key, it in scheduler.state_dict().items() if _is_scheduler(it)}
    for key, inner in held.items():
        _load_scheduler(inner, state[key])
    scheduler.load_state_dict({**state, **held})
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
    """A three-way merge of `last` and `new`, which both derive from `old`. `new` wins conflicts."""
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
