"""What calls of functions have in common, on a worker or through a runner."""

import sys
from dataclasses import dataclass
from pathlib import Path

from redpoll import _checks, _native
from redpoll._errors import BadValue
from redpoll.device import Device
from redpoll.device import device as parse_device

LeaseOptions = tuple[str | None, int, float | None, float | None]


@dataclass(frozen=True)
class Measurement:
    """How long a call took, in seconds, measured where the call ran."""

    results: tuple[float, ...]
    """One time for each repeat, which is the mean of that repeat's calls."""
    mean: float
    """The mean of `results`."""
    median: float
    """The median of `results`."""
    min: float
    """The shortest of `results`."""
    max: float
    """The longest of `results`."""
    std: float
    """The standard deviation of `results`."""


def get_include() -> Path:
    """Returns the folder of `redpoll.h`, for compiling a library that a worker can load."""
    return Path(__file__).with_name("include")


def lease_options(
    wanted: str | None, priority: int, wait: float | None, lease: float | None
) -> LeaseOptions:
    if not isinstance(priority, int):
        raise TypeError(f"priority must be an integer, not {priority!r}")
    if not -(2**31) <= priority < 2**31:
        raise BadValue(f"priority must fit 32 bits, and {priority} does not")
    return (
        _checks.optional(_checks.text, "a kind or a name", wanted),
        priority,
        _checks.seconds("timeout", wait),
        _checks.seconds("lease_timeout", lease),
    )


def call_options(timeout: float | None) -> _native.CallOptions:
    return _native.CallOptions(_checks.seconds("timeout", timeout), None, None)


def timing_options(
    device: Device | str | None,
    number: int,
    repeat: int,
    min_repeat_ms: float,
    cooldown_interval_ms: float,
    timeout: float | None,
) -> _native.CallOptions:
    timing = (
        _checks.count("number", number),
        _checks.count("repeat", repeat),
        _checks.number("min_repeat_ms", min_repeat_ms),
        _checks.number("cooldown_interval_ms", cooldown_interval_ms),
    )
    name = None if device is None else str(parse_device(device))
    return _native.CallOptions(_checks.seconds("timeout", timeout), name, timing)


def wait_for_device() -> None:
    """PyTorch returns before a GPU has done its work, which a measurement must include."""
    if (torch := sys.modules.get("torch")) is None:
        return
    name = _native.current_device()
    if name.startswith("cuda") and torch.cuda.is_initialized():
        torch.cuda.synchronize(name)
    elif name.startswith("mps"):
        torch.mps.synchronize()
