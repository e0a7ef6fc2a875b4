"""Translates the strategy and settings of a ServerApp into ours, and names what is left out."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.server import strategy as legacy
from flwr.serverapp.strategy import Strategy

from redpoll.compat import _flower_privacy
from redpoll.compat._flower_reading import Reading

_ADAPTIVE = {"lr": "eta", "beta1": "beta_1", "beta2": "beta_2", "tau": "tau"}
_FAULTY = {"faulty": "num_malicious_nodes num_malicious_clients"}
_KRUM = {**_FAULTY, "keep": "num_nodes_to_select num_clients_to_keep"}

# For each of Flower's classes, our name, and the attributes of each option in its two styles.
_STRATEGIES: dict[str, tuple[str, dict[str, str]]] = {
    "FedAvg": ("fedavg", {}),
    "FedProx": ("fedprox", {"mu": "proximal_mu"}),
    "FedAvgM": ("fedavgm", {"lr": "server_learning_rate", "momentum": "server_momentum"}),
    "FedAdam": ("fedadam", _ADAPTIVE),
    "FedYogi": ("fedyogi", _ADAPTIVE),
    "FedAdagrad": ("fedadagrad", {"lr": "eta", "tau": "tau"}),
    "FedMedian": ("median", {}),
    "FedTrimmedAvg": ("trimmed-mean", {"trim": "beta"}),
    "Krum": ("krum", _KRUM),
    "MultiKrum": ("krum", _KRUM),
    "Bulyan": ("bulyan", _FAULTY),
}

# The attributes of a strategy that may hold a function of the project's, and what we do instead.
_MEANS = "metrics are means, weighted by samples"
_FUNCTIONS = {
    "train_metrics_aggr_fn": _MEANS,
    "evaluate_metrics_aggr_fn": _MEANS,
    "fit_metrics_aggregation_fn": _MEANS,
    "evaluate_metrics_aggregation_fn": _MEANS,
    "selection_rule": "Bulyan selects with Krum",
    "first_aggregation_rule": "Bulyan selects with Krum",
}

# The default of Flower's `Strategy.start`, in seconds.
DEFAULT_TIMEOUT = 3600
_TRAIN_FRACTION, _TRAIN_LEAST = "fraction_train fraction_fit", "min_train_nodes min_fit_clients"
# --strategy asks for one of our strategies. The other two hide each client's reply.
_NEED_BUILT_IN_ROUND = ("--strategy", "--secure", "--privacy")


@dataclass
class Plan:
    """The fields of the command's `ServerPlan`, which documents them."""

    strategy: str | None
    train: tuple[float, int] | None
    evaluate: tuple[float, int] | None
    rounds: int | None
    timeout: float | None
    dropped: list[str]
    privacy: list[str]
    runs_rounds: bool = False
    """Whether the ServerApp's own code runs the rounds."""


def make(server_app: Any, reading: Reading, project: Path, flags: Collection[str]) -> Plan:
    """`flags` are the command's flags that affect whose code runs the rounds."""
    inner = unwrapped(reading.strategy)
    train = train_sampling(inner)
    evaluate = _sampling(inner, "fraction_evaluate", "min_evaluate_nodes min_evaluate_clients")
    if reading.arguments is None:
        rounds = getattr(reading.config, "num_rounds", None)
        timeout = getattr(reading.config, "round_timeout", None)
    else:
        rounds, timeout = reading.arguments.get("num_rounds"), reading.arguments.get("timeout")
        timeout = None if timeout == DEFAULT_TIMEOUT else timeout
    would_run = [reading.strategy, reading.server, reading.workflow, *reading.later]
    plan = Plan(
        _spec(inner),
        train if train is not None and train[0] > 0 else None,
        evaluate,
        rounds if isinstance(rounds, int) and rounds >= 0 else None,
        timeout if isinstance(timeout, int | float) else None,
        [],
        _flower_privacy.find(would_run, project),
    )
    has_own_rounds = _has_own_rounds(reading) and not plan.privacy
    overriding = [flag for flag in _NEED_BUILT_IN_ROUND if flag in flags]
    if has_own_rounds and not overriding:
        return _for_own_rounds(plan, reading, flags)
    if has_own_rounds:
        plan.dropped.append(
            f"with {' and '.join(overriding)}, Redpoll's built-in round takes the place of the "
            f"ServerApp's {name_of(reading)}"
        )
    plan.dropped += [*_dropped_of_strategy(reading.strategy), *_dropped_of_app(server_app, reading)]
    if train is not None and plan.train is None:
        plan.dropped.append(
            "the ServerApp trains no client, but here they train: --fraction decides"
        )
    return plan


def _has_own_rounds(reading: Reading) -> bool:
    """Whether the ServerApp's rounds differ from the built-in round with one of our strategies."""
    strategy = reading.strategy
    if strategy is None or reading.has_own_loop:
        return reading.has_own_loop
    return _spec(strategy) is None or bool(_own_methods(strategy))


def _for_own_rounds(plan: Plan, reading: Reading, flags: Collection[str]) -> Plan:
    plan.runs_rounds, plan.strategy = True, None
    plan.rounds = plan.rounds if reading.follows_rounds else None
    # The strategy evaluates within its round, so only these flags need a second evaluation.
    if not any(flag in flags for flag in ("--evaluate-first", "--keep-best evaluate")):
        plan.evaluate = 0.0, 0
    name = name_of(reading)
    plan.dropped += [
        f"{flag} applies only to Redpoll's evaluation after a round, and not to what the "
        f"ServerApp's {name} evaluates"
        for flag in ("--evaluate-fraction", "--evaluate-every")
        if flag in flags
    ]
    if "--patience" in flags:
        plan.dropped.append("if --patience stops the run, the code after its rounds does not run")
    if reading.server is not None and not _is_flowers(reading.server):
        plan.dropped.append("the ServerApp's own server does not run")
    return plan


def name_of(reading: Reading) -> str:
    """The name that messages use for the ServerApp's code that would run the rounds."""
    return "main function" if reading.has_own_loop else type(reading.strategy).__name__


def train_sampling(strategy: Any) -> tuple[float, int] | None:
    return _sampling(strategy, _TRAIN_FRACTION, _TRAIN_LEAST)


def set_train_count(strategy: Any, count: int) -> None:
    """Makes `strategy` train `count` nodes: Flower uses the minimum if the fraction is less."""
    for names, value in ((_TRAIN_FRACTION, 1e-12), (_TRAIN_LEAST, count)):
        for name in names.split():
            if hasattr(strategy, name):
                setattr(strategy, name, value)


def unwrapped(strategy: Any) -> Any:
    """The strategy that has the settings, inside any wrappers."""
    return _layers(strategy)[-1]


def _layers(strategy: Any) -> list[Any]:
    """A strategy and those that it wraps, from the outside in."""
    layers = [strategy]
    while _flower_class(layers[-1]) is None:
        held = getattr(layers[-1], "__dict__", {}).values()
        inner = [value for value in held if isinstance(value, Strategy | legacy.Strategy)]
        if len(inner) != 1 or any(inner[0] is layer for layer in layers):
            break
        layers += inner
    return layers


def _is_flowers(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] == "flwr"


def _flower_class(strategy: Any) -> type | None:
    """The nearest of Flower's classes that `strategy` is, unless that is abstract or a wrapper."""
    kind = next(filter(_is_flowers, type(strategy).__mro__), None)
    if kind is None or kind in (Strategy, legacy.Strategy) or _flower_privacy.is_protection(kind):
        return None
    return kind


def _attribute(strategy: Any, names: str) -> Any:
    values = (getattr(strategy, name, None) for name in names.split())
    return next((value for value in values if value is not None), None)


def _spec(strategy: Any) -> str | None:
    kind = _flower_class(strategy)
    if kind is None or kind.__name__ not in _STRATEGIES:
        return None
    name, attributes = _STRATEGIES[kind.__name__]
    found = {option: _attribute(strategy, names) for option, names in attributes.items()}
    options = {option: float(value) for option, value in found.items() if value is not None}
    if options.get("keep") == 0:
        # The older style's way to ask for plain Krum.
        options["keep"] = 1
    return f"{name}:{','.join(f'{option}={value!r}' for option, value in options.items())}"


def _sampling(strategy: Any, fraction: str, least: str) -> tuple[float, int] | None:
    share = _attribute(strategy, fraction)
    return None if share is None else (float(share), max(int(_attribute(strategy, least) or 0), 0))


def _dropped_of_strategy(strategy: Any) -> Iterator[str]:
    if strategy is None:
        return
    layers = _layers(strategy)
    if _spec(inner := layers[-1]) is None:
        name = (_flower_class(inner) or type(inner)).__name__
        yield f"the ServerApp's {name} does not run: --strategy decides, and is fedavg by default"
    for layer in layers:
        if methods := _own_methods(layer):
            names = ", ".join(f"{type(layer).__name__}.{method}" for method in methods)
            yield f"the ServerApp's own {names} {'does' if len(methods) == 1 else 'do'} not run"
    for name, instead in _FUNCTIONS.items():
        if (function := getattr(inner, name, None)) is not None and not _is_flowers(function):
            yield f"the ServerApp's {name} does not run: {instead}"


def _own_methods(strategy: Any) -> list[str]:
    """The methods of Flower's that the project overrides, except `summary` and special methods."""
    flowers = [kind for kind in type(strategy).__mro__ if _is_flowers(kind)]
    names = {name for kind in flowers for name, value in vars(kind).items() if callable(value)}
    return sorted(
        name
        for name in names - {"summary"}
        if not name.startswith("__") and not _is_flowers(getattr(strategy, name))
    )


def _dropped_of_app(server_app: Any, reading: Reading) -> Iterator[str]:
    if reading.strategy is None:
        yield (
            "the ServerApp's main function starts no strategy before it uses the Grid or ends, so "
            "none of its choices apply: --strategy, --fraction and --config decide"
        )
    if reading.later_at is not None:
        yield (
            f"the ServerApp's code after its rounds ({reading.later_at}) does not run: the model "
            "and the metrics are in --out"
        )
    parts = {
        "server": reading.server,
        "client manager": reading.client_manager,
        "workflow": reading.workflow,
        "fit_workflow": getattr(reading.workflow, "fit_workflow", None),
        "evaluate_workflow": getattr(reading.workflow, "evaluate_workflow", None),
    }
    for name, part in parts.items():
        if part is not None and not _is_flowers(part):
            yield f"the ServerApp's own {name} does not run"
    if server_app._lifespan.__name__ != "_empty_lifespan":
        yield "the ServerApp's lifespan ends before the first round"
