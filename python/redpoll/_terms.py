"""`Secure` and `Privacy`: the terms of a run, which a resume must keep."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from redpoll import _checks
from redpoll._errors import BadValue


@dataclass(frozen=True)
class Secure:
    """Secure aggregation: the coordinator learns only sums of several sites' replies.

    Pass it as a run's `secure`.
    """

    min: int | Literal["all"] | None = None
    """The fewest sites in a sum, or `"all"`. The default is a majority of the picked sites (under
    `Privacy`, the quorum), but at most half of `group`. It is never below `colluders + 2`."""
    colluders: int = 1
    """How many sites may side with the coordinator without breaking the protection."""
    group: int = 64
    """The most sites in one sum. More sites are split into several sums."""
    precision: int = 28
    """How many binary digits each number keeps after its point."""


@dataclass(frozen=True, kw_only=True)
class Privacy:
    """Differential privacy that protects whole clients.

    Pass it as a run's `privacy`. Give `epsilon` and `rounds`, or else `noise`.
    """

    clip: float | Literal["auto"]
    """The largest norm that an update may have. `"auto"` follows the median of the updates'
    norms."""
    epsilon: float | None = None
    """The run's budget. The run stops with `BudgetSpent` before a release that would exceed it."""
    delta: float = 1e-5
    """The δ that goes with each ε."""
    rounds: int | None = None
    """How many releases the budget must pay for. Each call of `train` is one release."""
    noise: float | None = None
    """The noise multiplier: the noise's standard deviation divided by `clip`. By default it is
    computed from `epsilon` and `rounds`."""
    local: bool = False
    """Whether each site adds all of the noise itself."""
    metrics: Mapping[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    """The metrics of `train` that are released too, each with its lowest and highest value."""


def secure_text(secure: object) -> str | None:
    """`secure` as `--secure` takes it, if it is on."""
    if secure is None or isinstance(secure, bool):
        return "" if secure else None
    if not isinstance(secure, Secure):
        raise TypeError(f"secure must be True or a redpoll.Secure, not {secure!r}")
    options = {name: getattr(secure, name) for name in ("min", "colluders", "group", "precision")}
    if secure.min is None:
        del options["min"]
    return ",".join(
        f"{name}={'all' if (name, value) == ('min', 'all') else _checks.count(name, value)}"
        for name, value in options.items()
    )


def privacy_fields(privacy: object) -> dict[str, Any] | None:
    """`privacy` in the form that the binding reads."""
    if privacy is None:
        return None
    if not isinstance(privacy, Privacy):
        raise TypeError(f"privacy must be a redpoll.Privacy, not {privacy!r}")
    if not isinstance(privacy.local, bool):
        raise TypeError(f"local must be True or False, not {privacy.local!r}")
    if not isinstance(privacy.metrics, Mapping):
        raise TypeError(f"metrics must be a dict of ranges by name, not {privacy.metrics!r}")
    epsilon, rounds, noise = privacy.epsilon, privacy.rounds, privacy.noise
    return {
        "clip": None if privacy.clip == "auto" else _checks.number("clip", privacy.clip),
        "epsilon": _checks.optional(_checks.number, "epsilon", epsilon),
        "delta": _checks.number("delta", privacy.delta),
        "rounds": None if rounds is None else _checks.count("rounds", rounds, least=1),
        "noise": _checks.optional(_checks.number, "noise", noise),
        "local": privacy.local,
        "metrics": {
            _checks.text("a metric's name", name): _range(name, ends)
            for name, ends in privacy.metrics.items()
        },
    }


def _range(name: str, ends: Any) -> tuple[float, ...]:
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise BadValue(f"the range of metric {name} must be (low, high), not {ends!r}")
    return tuple(_checks.number(f"the range of metric {name}", end) for end in ends)
