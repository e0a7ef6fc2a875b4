"""The rules that turn a round's updates into the next model.

Wherever Redpoll takes one of these objects, it also takes the object's text, such as
`"fedadam:lr=0.01"`.
"""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, overload

from redpoll import _checks, _native
from redpoll._errors import BadValue
from redpoll._native import strategy_default as _default
from redpoll._update import Update

__all__ = [
    "Bulyan",
    "DiLoCo",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedNova",
    "FedProx",
    "FedYogi",
    "Krum",
    "Median",
    "Scaffold",
    "Strategy",
    "TrimmedMean",
    "register",
]

_Step = TypeVar("_Step", bound=Callable[..., Any])

_HOW_TO_WRITE_ONE = (
    "a strategy of your own is a function step(model, updates, state, round), which "
    "redpoll.strategies.register gives a name"
)
# How the methods start that other libraries' strategies override.
_FOREIGN_METHODS = ("aggregate", "combine", "configure", "evaluate", "step", "__call__")


@dataclass(frozen=True)
class Strategy:
    """The base class of the built-in strategies.

    To write your own strategy, use `redpoll.strategies.register`.
    """

    name: ClassVar[str]
    """The strategy's name in its text form."""

    def __post_init__(self) -> None:
        _native.check_strategy(str(self))

    def __str__(self) -> str:
        if not hasattr(self, "name"):
            raise TypeError(
                f"{type(self).__name__} is no strategy: Strategy only holds the options of one "
                f"that has a name; {_HOW_TO_WRITE_ONE}"
            )
        options = ",".join(f"{key}={value}" for key, value in dataclasses.asdict(self).items())
        return f"{self.name}:{options}" if options else self.name


@dataclass(frozen=True)
class FedAvg(Strategy):
    """The mean of the updates, weighted by samples (McMahan et al. 2017)."""

    name = "fedavg"


@dataclass(frozen=True)
class FedProx(Strategy):
    """FedAvg, for clients that add a proximal term to their loss (Li et al. 2020)."""

    name = "fedprox"
    mu: float = _default(name, "mu")
    """The weight of the proximal term. Clients read it as `ctx.config["proximal_mu"]`."""


@dataclass(frozen=True)
class FedAvgM(Strategy):
    """FedAvg with momentum on the server (Hsu et al. 2019)."""

    name = "fedavgm"
    lr: float = _default(name, "lr")
    """The server's learning rate."""
    momentum: float = _default(name, "momentum")
    """The share of the momentum that carries over to the next round."""


@dataclass(frozen=True)
class FedAdam(Strategy):
    """Adam on the server (Reddi et al. 2021), with Flower's bias correction."""

    name = "fedadam"
    lr: float = _default(name, "lr")
    """The server's learning rate."""
    beta1: float = _default(name, "beta1")
    """The decay rate of the first moment."""
    beta2: float = _default(name, "beta2")
    """The decay rate of the second moment."""
    tau: float = _default(name, "tau")
    """The constant that is added to the square root in the step's divisor."""


@dataclass(frozen=True)
class FedYogi(Strategy):
    """Yogi on the server (Reddi et al. 2021)."""

    name = "fedyogi"
    lr: float = _default(name, "lr")
    """The server's learning rate."""
    beta1: float = _default(name, "beta1")
    """The decay rate of the first moment."""
    beta2: float = _default(name, "beta2")
    """The decay rate of the second moment."""
    tau: float = _default(name, "tau")
    """The constant that is added to the square root in the step's divisor."""


@dataclass(frozen=True)
class FedAdagrad(Strategy):
    """Adagrad on the server (Reddi et al. 2021)."""

    name = "fedadagrad"
    lr: float = _default(name, "lr")
    """The server's learning rate."""
    tau: float = _default(name, "tau")
    """The constant that is added to the square root in the step's divisor."""


@dataclass(frozen=True)
class DiLoCo(Strategy):
    """Nesterov's momentum on the server, for many local steps a round (Douillard et al. 2023)."""

    name = "diloco"
    lr: float = _default(name, "lr")
    """The server's learning rate."""
    momentum: float = _default(name, "momentum")
    """The share of the momentum that carries over to the next round."""


@dataclass(frozen=True)
class Scaffold(Strategy):
    """FedAvg with control variates against client drift (Karimireddy et al. 2020, option II).

    Each client gets the server's control variate as `ctx.extra`, and returns the change of its own
    control variate as the update's `extra`.
    """

    name = "scaffold"


@dataclass(frozen=True)
class FedNova(Strategy):
    """Divides each client's change by its number of local steps (Wang et al. 2020).

    Each client reports that number as the metric `steps`.
    """

    name = "fednova"


@dataclass(frozen=True)
class Median(Strategy):
    """The unweighted median of each element (Yin et al. 2018)."""

    name = "median"


@dataclass(frozen=True)
class TrimmedMean(Strategy):
    """The unweighted mean of each element, without its extreme values (Yin et al. 2018)."""

    name = "trimmed-mean"
    trim: float = _default(name, "trim")
    """The share of the values to leave out at each end."""


@dataclass(frozen=True)
class Krum(Strategy):
    """The mean of the `keep` updates that lie nearest to the others (Blanchard et al. 2017)."""

    name = "krum"
    faulty: int = int(_default(name, "faulty"))
    """The number of bad updates to allow for."""
    keep: int = int(_default(name, "keep"))
    """How many updates to average."""


@dataclass(frozen=True)
class Bulyan(Strategy):
    """Repeated Krum, then a mean around each element's median (El Mhamdi et al. 2018)."""

    name = "bulyan"
    faulty: int = int(_default(name, "faulty"))
    """The number of bad updates to allow for."""


def _spec(strategy: object) -> str:
    if not isinstance(strategy, str | Strategy):
        raise TypeError(
            f"strategy must be a name or an object from redpoll.strategies, not {strategy!r}; "
            "give a function of your own a name with redpoll.strategies.register"
        )
    spec = str(strategy)
    if unused := [name for name in dir(strategy) if _is_foreign_method(strategy, name)]:
        methods = f"{', '.join(unused)} of {type(strategy).__name__}"
        message = f"Redpoll uses {spec} and never calls {methods}: {_HOW_TO_WRITE_ONE}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return spec


def _is_foreign_method(strategy: object, name: str) -> bool:
    return name.startswith(_FOREIGN_METHODS) and inspect.ismethod(getattr(strategy, name))


class _Updates(Sequence[Update]):
    """Reads each update when it is asked for, so that a loop holds one at a time."""

    def __init__(self, held: _native.HeldUpdates) -> None:
        self._held = held

    def __len__(self) -> int:
        return len(self._held)

    def __getitem__(self, index: Any) -> Any:
        indexes = range(len(self))[index]
        if isinstance(indexes, range):
            return [self._held.copy(each) for each in indexes]
        return self._held.copy(indexes)


@overload
def register(name: str) -> Callable[[_Step], _Step]: ...
@overload
def register(name: str, step: _Step) -> _Step: ...
def register(name: str, step: Callable[..., Any] | None = None) -> Any:
    """Registers your own strategy under `name`. Without `step`, it works as a decorator.

    The strategy is a function `step(model, updates, state, round)` that returns the next model.

    `model` is the current model, or None if there is none. `updates` is a lazy sequence of checked
    `Update` objects, in the order of their peers. `state` is a dict that is checkpointed. `round`
    counts from 1.

    Any further parameter whose default is a number becomes an option, which users set with
    `name:key=value`.
    """
    _checks.text("a strategy's name", name)
    if step is None:
        return lambda step: register(name, step)
    extras = list(inspect.signature(step).parameters.values())[4:]
    defaults = {p.name: p.default for p in extras if isinstance(p.default, int | float)}

    def option(key: str, value: float) -> float:
        kind = type(defaults[key])
        return kind(value) if issubclass(kind, int) and value.is_integer() else value

    def call(
        model: Any, held: _native.HeldUpdates, state: Any, round: int, given: dict[str, float]
    ) -> Any:
        options = {key: option(key, value) for key, value in given.items()}
        result = step(model, _Updates(held), state, round, **options)
        if result is None:
            raise BadValue(f"the strategy {name} returned None, not the next model")
        return result

    _native.register_strategy(name, list(defaults.items()), call)
    return step
